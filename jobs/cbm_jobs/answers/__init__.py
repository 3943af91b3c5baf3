"""`cbm intervene` and `cbm label-next`: what people's answers are worth, and which images to ask about."""
