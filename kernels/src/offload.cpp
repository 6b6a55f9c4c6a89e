#include "offload.h"

#include <algorithm>

#include "require.h"
#include "spin.h"

namespace ktctl {
namespace {

std::vector<int> take_hints(int32_t* hints, int count, int experts) {
  std::vector<int> taken;
  for (int i = 0; i < count; ++i) {
    const int hint = __atomic_exchange_n(hints + i, -1, __ATOMIC_RELAXED);
    if (hint >= 0 && hint < experts && std::ranges::find(taken, hint) == taken.end()) taken.push_back(hint);
  }
  return taken;
}

}  // namespace

void serve_layers(std::span<const std::shared_ptr<Experts>> layers,
                  std::span<const std::shared_ptr<ExpertPrefetcher>> prefetchers, const Mailbox& mailbox,
                  double timeout_seconds) {
  size_t layer = 0;
  try {
    require(timeout_seconds > 0 && timeout_seconds < 1e6, timeout_seconds,
            " seconds is not a usable timeout");
    const auto timeout =
        std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(timeout_seconds));
    const Workers::Lock lock(layers.front()->workers());
    Routing routing = mailbox.routing;
    const bool looks_ahead = !prefetchers.empty() && routing.tokens == 1;
    if (looks_ahead || (mailbox.hints && routing.tokens == 1)) routing.split = Split::kByRows;
    std::vector<float> earlier_input;  // A copy: the device may overwrite the mailbox once it is answered.
    for (; layer < layers.size(); ++layer) {
      int32_t* requested = mailbox.requested + layer;
      std::vector<int> likely;
      if (mailbox.hints)
        likely = take_hints(mailbox.hints + layer * routing.top_k, routing.top_k, layers[layer]->count());
      if (!__atomic_load_n(requested, __ATOMIC_RELAXED)) {
        if (!earlier_input.empty()) likely = prefetchers[layer]->predict(earlier_input.data(), routing.top_k);
        if (!likely.empty()) layers[layer]->fetch(likely, requested);
      }
      if (!spin_until([&] { return __atomic_load_n(requested, __ATOMIC_ACQUIRE) != 0; }, timeout)) {
        throw Timeout("the GPU did not reach expert layer " + std::to_string(layer) + " in time");
      }
      if (__atomic_exchange_n(requested, 0, __ATOMIC_RELAXED) == kNothing) continue;
      layers[layer]->forward(mailbox.outputs, mailbox.inputs, routing);
      if (looks_ahead) earlier_input.assign(mailbox.inputs, mailbox.inputs + layers[layer]->hidden_size());
      __atomic_store_n(mailbox.finished + layer, 1, __ATOMIC_RELEASE);
    }
  } catch (...) {
    for (; layer < layers.size(); ++layer) __atomic_store_n(mailbox.finished + layer, 1, __ATOMIC_RELEASE);
    throw;
  }
}

}  // namespace ktctl
