// Whole matrices to and from the packed format.
#pragma once

#include <stdexcept>
#include <string>

#include "isa.h"

namespace ktctl {

struct NotFinite : std::runtime_error {
  NotFinite() : std::runtime_error("a weight is NaN or infinite") {}
};

Method parse_method(const std::string& name);

// Both packers throw NotFinite.
void pack(const Isa& isa, Method method, const float* matrix, int rows, int columns, uint8_t* packed);

// `scales` is [rows][groups of kFloatGroup columns].
void pack_fp8(const uint8_t* codes, const float* scales, int rows, int columns, uint8_t* packed);

// `row` counts within the panel.
void unpack_row(Method method, const uint8_t* panel, int row, int columns, float* values);

}  // namespace ktctl
