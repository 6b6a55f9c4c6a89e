// The only file that knows Python. Array shapes are checked here; ktctl/_kernels.pyi documents the calls.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <system_error>

#include "bandwidth.h"
#include "decoder.h"
#include "offload.h"
#include "packing.h"
#include "rearrange.h"
#include "require.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ktctl {
namespace {

template <class T, int kDimensions = 2>
using Array = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
template <class T>
using Result = nb::ndarray<nb::numpy, T>;
template <class T>
using Shared = std::shared_ptr<T>;

template <class T>
Result<T> allocate(size_t rows, size_t columns) {
  T* data =
      static_cast<T*>(std::aligned_alloc(kLineBytes, round_up(rows * columns * sizeof(T) + 1, kLineBytes)));
  if (!data) throw std::bad_alloc();
  return Result<T>(data, {rows, columns}, nb::capsule(data, [](void* owned) noexcept { std::free(owned); }));
}

template <class T>
void require_shape(const Array<T>& array, size_t rows, size_t columns, const char* name) {
  require(array.shape(0) == rows && array.shape(1) == columns, name, " must be ", rows, " x ", columns,
          ", not ", array.shape(0), " x ", array.shape(1));
}

// Lets other Python threads run, and waits for the workers.
struct Exclusive {
  explicit Exclusive(Workers& workers) : lock(workers) {}
  nb::gil_scoped_release release;
  Workers::Lock lock;
};

std::pair<size_t, size_t> packed_shape(Method method, long rows, long columns) {
  return {panel_count(checked_size(rows, "the number of rows")),
          panel_bytes(method, checked_size(columns, "the number of columns"))};
}

Routing checked_routing(const Experts& experts, const Array<const float>& inputs,
                        const Array<const int32_t>& ids, const Array<const float>& weights) {
  const int tokens = checked_size(inputs.shape(0), "the number of tokens", 1 << 20);
  const int top_k = checked_size(ids.shape(1), "the number of experts a token", 1024);
  require_shape(inputs, tokens, experts.hidden_size(), "inputs");
  require_shape(ids, tokens, top_k, "ids");
  require_shape(weights, tokens, top_k, "weights");
  return {ids.data(), weights.data(), tokens, top_k};
}

void bind_packing(nb::module_& module) {
  module.def(
      "packed_shape",
      [](const std::string& method, long rows, long columns) {
        return packed_shape(parse_method(method), rows, columns);
      },
      "method"_a, "rows"_a, "columns"_a);
  module.def(
      "pack",
      [](const std::string& name, Array<const float> matrix, const std::string& isa) {
        const auto [panels, size] = packed_shape(parse_method(name), matrix.shape(0), matrix.shape(1));
        Result<uint8_t> packed = allocate<uint8_t>(panels, size);
        const nb::gil_scoped_release release;
        pack(find_isa(isa), parse_method(name), matrix.data(), matrix.shape(0), matrix.shape(1),
             packed.data());
        return packed;
      },
      "method"_a, "matrix"_a, "isa"_a = "auto");
  module.def(
      "pack_fp8",
      [](Array<const uint8_t> codes, Array<const float> scales) {
        const auto [panels, size] = packed_shape(Method::kFp8, codes.shape(0), codes.shape(1));
        require_shape(scales, codes.shape(0), ceil_div(codes.shape(1), kFloatGroup), "scales");
        Result<uint8_t> packed = allocate<uint8_t>(panels, size);
        const nb::gil_scoped_release release;
        pack_fp8(codes.data(), scales.data(), codes.shape(0), codes.shape(1), packed.data());
        return packed;
      },
      "codes"_a, "scales"_a);
  module.def(
      "rearrange",
      [](const std::string& name, const std::string& type,
         nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu> blocks, long columns,
         Array<const int32_t, 1> places, Array<uint8_t> packed, float factor, Array<const uint8_t> codebook) {
        const Method method = parse_method(name);
        require_shape(packed, packed.shape(0), packed_shape(method, 1, columns).second, "the packed matrix");
        require(places.size() == blocks.shape(0), blocks.shape(0), " rows need as many places");
        require(blocks.size() == 0 || blocks.stride(1) == 1, "a row's bytes must be next to each other");
        const QuantizedRows rows{type,
                                 blocks.data(),
                                 blocks.stride(0),
                                 blocks.shape(1),
                                 static_cast<int>(columns),
                                 factor,
                                 {codebook.data(), codebook.is_valid() ? codebook.size() : 0}};
        const std::vector<int32_t> own_places(places.data(), places.data() + places.size());
        const nb::gil_scoped_release release;
        rearrange(method, rows, own_places, packed.data(), packed.shape(0));
      },
      "method"_a, "type"_a, "blocks"_a, "columns"_a, "places"_a, "packed"_a.noconvert(), "factor"_a = 1.f,
      "codebook"_a = nb::none());
  module.def(
      "unpack",
      [](const std::string& name, Array<const uint8_t> packed, long rows, long columns) {
        const Method method = parse_method(name);
        const auto [panels, size] = packed_shape(method, rows, columns);
        require_shape(packed, panels, size, "the packed matrix");
        Result<float> matrix = allocate<float>(rows, columns);
        const nb::gil_scoped_release release;
        for (long row = 0; row < rows; ++row) {
          unpack_row(method, packed.data() + row / kPanelRows * size, row % kPanelRows, columns,
                     matrix.data() + row * columns);
        }
        return matrix;
      },
      "method"_a, "packed"_a, "rows"_a, "columns"_a);
}

void bind_workers(nb::module_& module) {
  module.def("available_isas", [] {
    std::vector<std::string> names;
    for (const Isa* isa : available_isas()) names.push_back(isa->name);
    return names;
  });
  module.def("read_bandwidth", &read_bandwidth, "cpus"_a, "size"_a, "seconds"_a,
             nb::call_guard<nb::gil_scoped_release>());
  nb::class_<Workers>(module, "Workers")
      .def(nb::new_(
               [](const std::vector<std::vector<int>>& pools, const std::vector<int>& nodes,
                  const std::string& isa) { return std::make_shared<Workers>(pools, nodes, find_isa(isa)); }),
           "pools"_a, "nodes"_a = std::vector<int>(), "isa"_a = "auto")
      .def_prop_ro("isa", [](const Workers& workers) { return workers.isa().name; })
      .def_prop_ro("thread_count", &Workers::thread_count)
      .def_prop_ro("warnings", &Workers::warnings);
}

void bind_matrices(nb::module_& module) {
  nb::class_<Matrices>(module, "Matrices")
      .def(
          "__init__",
          [](Matrices* self, Shared<Workers> workers, const std::string& method, int count, int rows,
             int columns) {
            const Exclusive exclusive(*workers);
            new (self) Matrices(workers, parse_method(method), count, rows, columns);
          },
          "workers"_a, "method"_a, "count"_a, "rows"_a, "columns"_a)
      .def(
          "assign",
          [](Matrices& self, int index, Array<const uint8_t> packed) {
            require_shape(packed, panel_count(self.rows()), self.tile_bytes() / 2, "the packed matrix");
            const Exclusive exclusive(self.workers());
            self.assign(index, packed.data());
          },
          "index"_a, "packed"_a)
      .def(
          "read",
          [](Matrices& self, int descriptor, const std::vector<int64_t>& offsets) {
            const Exclusive exclusive(self.workers());
            self.read(descriptor, offsets);
          },
          "descriptor"_a, "offsets"_a)
      .def(
          "set_bias",
          [](Matrices& self, Array<const float> bias) {
            require_shape(bias, self.count(), self.rows(), "the bias");
            const Exclusive exclusive(self.workers());
            self.set_bias(bias.data());
          },
          "bias"_a)
      .def("slices",
           [](const Matrices& self) {
             std::vector<std::pair<int, Result<uint8_t>>> views;
             for (const auto& [tiles, memory] : self.slices()) {
               const nb::capsule owner(new Memory(memory),
                                       [](void* owned) noexcept { delete static_cast<Memory*>(owned); });
               const size_t shape[] = {static_cast<size_t>(self.count()), 2ul * tiles.size(),
                                       self.tile_bytes() / 2};
               views.emplace_back(2 * tiles.begin, Result<uint8_t>(memory.get(), 3, shape, owner));
             }
             return views;
           })
      .def(
          "multiply",
          [](const Matrices& self, Array<const float> inputs, int index) {
            const int tokens = checked_size(inputs.shape(0), "the number of tokens", 1 << 20);
            require_shape(inputs, tokens, self.columns(), "inputs");
            Result<float> outputs = allocate<float>(tokens, self.rows());
            const Exclusive exclusive(self.workers());
            self.multiply(index, inputs.data(), tokens, outputs.data(), self.rows());
            return outputs;
          },
          "inputs"_a, "index"_a = 0);
}

void bind_experts(nb::module_& module) {
  nb::class_<Experts>(module, "Experts")
      .def(
          "__init__",
          [](Experts* self, Shared<Matrices> gate_up, Shared<Matrices> down, float alpha, float limit,
             float up_offset, int wave_rows,
             float cubic) { new (self) Experts(gate_up, down, {alpha, limit, up_offset, cubic}, wave_rows); },
          "gate_up"_a, "down"_a, "alpha"_a = 1.f, "limit"_a = INFINITY, "up_offset"_a = 0.f,
          "wave_rows"_a = INT32_MAX, "cubic"_a = 0.f)
      .def(
          "forward",
          [](const Experts& self, Array<const float> inputs, Array<const int32_t> ids,
             Array<const float> weights, Array<float> outputs) {
            const Routing routing = checked_routing(self, inputs, ids, weights);
            if (!outputs.is_valid())
              outputs = Array<float>(allocate<float>(routing.tokens, self.hidden_size()));
            require_shape(outputs, routing.tokens, self.hidden_size(), "outputs");
            const Exclusive exclusive(self.workers());
            self.forward(outputs.data(), inputs.data(), routing);
            return Result<float>(outputs);
          },
          "inputs"_a, "ids"_a, "weights"_a, "outputs"_a.noconvert() = nb::none());
}

void bind_offload(nb::module_& module) {
  nb::class_<ExpertPrefetcher>(module, "ExpertPrefetcher")
      .def(nb::init<Shared<Matrices>, std::vector<int>, std::vector<float>>(), "router"_a, "indices"_a,
           "corrections"_a = std::vector<float>())
      .def(
          "predict",
          [](const ExpertPrefetcher& self, Array<const float> inputs, int top_k) {
            require_shape(inputs, 1, self.hidden_size(), "inputs");
            const Exclusive exclusive(self.workers());
            return self.predict(inputs.data(), top_k);
          },
          "inputs"_a, "top_k"_a);
  // No conversion: a device is watching these very addresses.
  module.def(
      "serve_layers",
      [](const std::vector<Shared<Experts>>& layers, Array<const float> inputs, Array<const int32_t> ids,
         Array<const float> weights, Array<float> outputs, Array<int32_t, 1> requested,
         Array<int32_t, 1> finished, double timeout, const std::vector<Shared<ExpertPrefetcher>>& prefetchers,
         Array<int32_t> hints) {
        const size_t count = checked_size(layers.size(), "the number of layers");
        for (const Shared<Experts>& layer : layers) {
          require(layer && &layer->workers() == &layers[0]->workers() &&
                      layer->hidden_size() == layers[0]->hidden_size(),
                  "all layers must have the same workers and hidden size");
        }
        require(prefetchers.empty() || prefetchers.size() == count, count,
                " layers need as many prefetchers, or none");
        for (size_t i = 0; i < prefetchers.size(); ++i) {
          require(prefetchers[i] && &prefetchers[i]->workers() == &layers[i]->workers() &&
                      prefetchers[i]->hidden_size() == layers[i]->hidden_size() &&
                      prefetchers[i]->stack_size() <= layers[i]->count(),
                  "prefetcher ", i, " does not match its layer's workers, hidden size or experts");
        }
        const Routing routing = checked_routing(*layers[0], inputs, ids, weights);
        require_shape(outputs, routing.tokens, layers[0]->hidden_size(), "outputs");
        require(requested.size() >= count && finished.size() >= count, count, " layers need as many flags");
        if (hints.is_valid()) require_shape(hints, count, routing.top_k, "hints");
        const nb::gil_scoped_release release;
        serve_layers(
            layers, prefetchers,
            {inputs.data(), routing, outputs.data(), requested.data(), finished.data(), hints.data()},
            timeout);
      },
      "layers"_a, "inputs"_a.noconvert(), "ids"_a.noconvert(), "weights"_a.noconvert(),
      "outputs"_a.noconvert(), "requested"_a.noconvert(), "finished"_a.noconvert(), "timeout"_a,
      "prefetchers"_a = nb::tuple(), "hints"_a.noconvert() = nb::none());
}

void bind_attention(nb::module_& module) {
  module.attr("PAGE_TOKENS") = kPageTokens;
  nb::class_<Segment>(module, "Segment")
      .def(nb::init<int, int, std::vector<int>>(), "start"_a, "tokens"_a, "pages"_a);
  nb::class_<Attention>(module, "Attention")
      .def(
          "__init__",
          [](Attention* self, Shared<Workers> workers, int layers, int query_heads, int kv_heads,
             int head_size, int pages) {
            const Exclusive exclusive(*workers);
            new (self) Attention(workers, {layers, query_heads, kv_heads, head_size, pages});
          },
          "workers"_a, "layers"_a, "query_heads"_a, "kv_heads"_a, "head_size"_a, "pages"_a)
      .def(
          "forward",
          [](Attention& self, int layer, const std::vector<Segment>& segments, Array<const float> qkv,
             float scale) {
            require(layer >= 0 && layer < self.shape().layers, "there is no layer ", layer);
            require_shape(qkv, self.check(segments), self.qkv_size(), "qkv");
            Result<float> outputs = allocate<float>(qkv.shape(0), self.query_size());
            const Exclusive exclusive(self.workers());
            self.forward(layer, segments, qkv.data(), scale, outputs.data());
            return outputs;
          },
          "layer"_a, "segments"_a, "qkv"_a, "scale"_a)
      .def(
          "copy_page",
          [](Attention& self, int source, int target) {
            const Exclusive exclusive(self.workers());
            self.copy_page(source, target);
          },
          "source"_a, "target"_a)
      .def_prop_ro("page_bytes", &Attention::page_bytes)
      .def(
          "read_page",
          [](Attention& self, int index, Array<uint8_t, 1> bytes) {
            const Exclusive exclusive(self.workers());
            self.read_page(index, {bytes.data(), bytes.size()});
          },
          "index"_a, "bytes"_a.noconvert())
      .def(
          "write_page",
          [](Attention& self, int index, Array<const uint8_t, 1> bytes) {
            const Exclusive exclusive(self.workers());
            self.write_page(index, {bytes.data(), bytes.size()});
          },
          "index"_a, "bytes"_a);
}

void bind_decoder(nb::module_& module) {
  using Weights = std::vector<float>;
  nb::class_<DecoderOptions>(module, "DecoderOptions")
      .def(nb::init<Weights, float, float, float, float, float, float, float, int, bool>(),
           "rope_frequencies"_a, "rope_scale"_a, "norm_epsilon"_a, "attention_scale"_a, "embedding_scale"_a,
           "residual_scale"_a, "logit_scale"_a, "qkv_limit"_a, "top_k"_a, "normalize_top_k"_a);
  nb::class_<DecoderLayer>(module, "DecoderLayer")
      .def(nb::init<Weights, Weights, Weights, Weights, Shared<Matrices>, Shared<Matrices>, Shared<Matrices>,
                    Shared<Matrices>, Shared<Experts>, Shared<Experts>>(),
           "attention_norm"_a, "mlp_norm"_a, "query_norm"_a, "key_norm"_a, "query_key"_a, "value"_a,
           "output"_a, "router"_a.none(), "routed"_a.none(), "shared"_a.none());
  nb::class_<Decoder>(module, "Decoder")
      .def(nb::init<Shared<Attention>, Shared<Matrices>, std::vector<DecoderLayer>, Weights, Shared<Matrices>,
                    DecoderOptions>(),
           "attention"_a, "embeddings"_a, "layers"_a, "final_norm"_a, "head"_a, "options"_a)
      .def(
          "forward",
          [](Decoder& self, const std::vector<int>& tokens, const std::vector<Segment>& segments,
             const std::vector<int>& wanted) {
            Result<float> logits = allocate<float>(wanted.size(), self.vocab_size());
            const Exclusive exclusive(self.workers());
            self.forward(tokens, segments, wanted, logits.data());
            return logits;
          },
          "tokens"_a, "segments"_a, "wanted"_a);
}

void translate_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Timeout& error) {
    PyErr_SetString(PyExc_TimeoutError, error.what());
  } catch (const NotFinite& error) {
    PyErr_SetString(PyExc_FloatingPointError, error.what());
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

}  // namespace
}  // namespace ktctl

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // A server exits with its model still loaded.
  nb::register_exception_translator(ktctl::translate_error);
  ktctl::bind_packing(module);
  ktctl::bind_workers(module);
  ktctl::bind_matrices(module);
  ktctl::bind_experts(module);
  ktctl::bind_offload(module);
  ktctl::bind_attention(module);
  ktctl::bind_decoder(module);
}
