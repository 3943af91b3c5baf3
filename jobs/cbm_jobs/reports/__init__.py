"""The parts of the page that `cbm report` writes."""
