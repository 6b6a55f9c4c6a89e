#include "handover.h"

#include "require.h"
#include "spin.h"

namespace ktctl {

void serve_layers(std::span<const std::shared_ptr<Experts>> layers, const Mailbox& mailbox,
                  double timeout_seconds) {
  size_t layer = 0;
  try {
    require(timeout_seconds > 0 && timeout_seconds < 1e6, timeout_seconds,
            " seconds is not a usable timeout");
    const auto patience =
        std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(timeout_seconds));
    const Workers::Turn turn(layers.front()->workers());
    for (; layer < layers.size(); ++layer) {
      int32_t* requested = mailbox.requested + layer;
      if (!spin_until([&] { return __atomic_load_n(requested, __ATOMIC_ACQUIRE) != 0; }, patience)) {
        throw Timeout("the GPU did not reach expert layer " + std::to_string(layer) + " in time");
      }
      __atomic_store_n(requested, 0, __ATOMIC_RELAXED);
      layers[layer]->forward(mailbox.outputs, mailbox.inputs, mailbox.routing);
      __atomic_store_n(mailbox.finished + layer, 1, __ATOMIC_RELEASE);
    }
  } catch (...) {
    for (; layer < layers.size(); ++layer) __atomic_store_n(mailbox.finished + layer, 1, __ATOMIC_RELEASE);
    throw;
  }
}

}  // namespace ktctl
