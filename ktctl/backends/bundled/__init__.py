"""ktctl's own engine. It needs no GPU and, for the common architectures, no other install."""
