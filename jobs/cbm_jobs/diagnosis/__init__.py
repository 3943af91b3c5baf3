"""The checks of `cbm doctor`."""
