"""One package per backend, behind one interface."""
