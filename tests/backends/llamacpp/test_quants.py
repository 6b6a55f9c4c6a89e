import pytest

from ktctl.backends.llamacpp.quants import estimate_contents, file_bytes, find_quant
from ktctl.model import catalogue
from ktctl.units import GIB, MIB
from tests.support.plans import DEEPSEEK_R1, GRANITE


@pytest.mark.parametrize(
    ("model", "name", "size"),
    [
        (GRANITE, "Q4_0", 731 * MIB),
        (GRANITE, "Q4_K_M", 782 * MIB),
        (GRANITE, "Q8_0", 1.42e9),
        (GRANITE, "BF16", 2.67e9),
        (DEEPSEEK_R1, "Q4_0", 353 * GIB),
        (DEEPSEEK_R1, "Q4_K_M", 379 * GIB),
        (DEEPSEEK_R1, "UD-Q2_K_XL", 212 * GIB),
        ("Qwen/Qwen3-30B-A3B", "UD-Q4_K_XL", 16.49 * GIB),
    ],
)
def test_estimates_are_near_real_files(model, name, size):
    contents = estimate_contents(catalogue.find(model).facts, find_quant(name))
    assert file_bytes(contents) == pytest.approx(size, rel=0.04)


def test_rows_that_are_no_multiple_of_256_take_a_wider_type():
    contents = estimate_contents(catalogue.find("zai-org/GLM-4.5-Air").facts, find_quant("Q4_K_M"))
    assert contents.expert_types == ("Q4_K", "Q5_0", "Q8_0")


@pytest.mark.parametrize(
    ("spelling", "name", "makeable"),
    [
        ("q4_k", "Q4_K_M", True),
        ("iq1_s_r4", "IQ1_S_R4", False),
        ("mxfp4_moe", "MXFP4", True),
        ("tq1_0", "TQ1_0", True),
        ("iq2_xxs", "IQ2_XXS", False),
        ("ud-iq1_s", "UD-IQ1_S", False),
        ("UD-TQ1_0", "UD-TQ1_0", False),
        ("Q6_K_L", "Q6_K_L", False),
        ("UD-Q8_K_XL", "UD-Q8_K_XL", False),
    ],
)
def test_spellings(spelling, name, makeable):
    assert (find_quant(spelling).name, find_quant(spelling).makeable) == (name, makeable)


@pytest.mark.parametrize("name", ["", "int4", "AMXINT4", "Q9_K", "Q4"])
def test_other_names_are_unknown(name):
    assert find_quant(name) is None
