"""The fast path: every unit's gradient norm from one pass. It must match the reference path."""
