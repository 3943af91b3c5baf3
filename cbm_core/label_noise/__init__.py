"""The statistics that find wrong labels, and say what they should be.

These words have one meaning here:

- A *question* is the label, or one concept. An *item* is one question about one image.
- An *answer* is the value that one annotator gave for one item, in the data set. The answers that a person gives to a
  trained model are another matter, and belong to `cbm_core.answers`.
- The *judge* is a model that predicts each item without having trained on its image.
- An answer's *score* is the posterior probability that it is wrong.
- A *verdict* is the true value of an item, as a person who reviews it says.

Start with `score_annotations`, which calls most of the rest.
"""
