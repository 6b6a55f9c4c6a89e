// Serving a GPU's expert calls through flags in pinned memory, with no Python in between.
#pragma once

#include <stdexcept>

#include "experts.h"
#include "prefetcher.h"

namespace ktctl {

struct Timeout : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What the device sets a layer's flag to. It does not wait for an answer to kNothing.
enum Request : int32_t { kWork = 1, kNothing };

struct Mailbox {
  const float* inputs;
  Routing routing;
  float* outputs;
  int32_t* requested;  // One flag a layer, set by the device.
  int32_t* finished;   // One flag a layer, awaited by the device.
  int32_t* hints;      // Null, or [layers][top_k]: experts that the device expects to ask for, or -1.
};

// Serves each layer once, in order. On any error it releases the device before it throws.
// With hints or a prefetcher for each layer, a single token's likely experts are fetched while the device
// works.
void serve_layers(std::span<const std::shared_ptr<Experts>> layers,
                  std::span<const std::shared_ptr<ExpertPrefetcher>> prefetchers, const Mailbox& mailbox,
                  double timeout_seconds);

}  // namespace ktctl
