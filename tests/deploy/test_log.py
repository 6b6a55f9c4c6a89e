from contextlib import closing
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from ktctl.deploy.log import OLD_LOGS_KEPT, LogReader, LogWriter, last_lines


@given(st.lists(st.integers(0, 40), max_size=6))
def test_a_secret_is_hidden_however_the_writes_cut_it(tmp_path_factory, cuts):
    path = tmp_path_factory.mktemp("log") / "server.log"
    text = b"key=sk-sesame, sk-sk-sesame and sk-ses"
    writer = LogWriter(path, ["sk-sesame"])
    edges = [0, *sorted(cuts), len(text)]
    for start, stop in pairwise(edges):
        writer.write(text[start:stop])
    writer.close()
    assert path.read_bytes() == b"key=[redacted], sk-[redacted] and sk-ses"


def test_the_log_rotates_and_a_reader_misses_nothing(tmp_path):
    path = tmp_path / "server.log"
    path.touch()
    writer, lines, seen = LogWriter(path, [], max_bytes=100), [f"line {n} é\n" for n in range(200)], ""
    with closing(LogReader(path)) as reader:
        for line in lines:
            writer.write(line.encode()[:-2])
            seen += reader.read()
            writer.write(line.encode()[-2:])
        assert seen + reader.read() == "".join(lines)
    sizes = [file.stat().st_size for file in tmp_path.iterdir()]
    assert len(sizes) == 1 + OLD_LOGS_KEPT
    assert max(sizes) < 120


def test_a_log_that_cannot_be_written_does_not_stop_the_server(tmp_path):
    path = tmp_path / "gone" / "server.log"
    writer = LogWriter(path, [])
    writer.write(b"lost\n")
    path.parent.mkdir()
    writer.write(b"10%\r20%\n\n")
    assert last_lines(path, 5) == ["10%", "20%"]
