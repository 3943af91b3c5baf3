"""The statistics that find wrong labels, and say what they should be.

These words have one meaning here:

- A *question* is the label, or one concept. An *item* is one question about one image.
- An *answer* is the value that one annotator gave for one item.
- The *judge* is a model that predicts each item without having trained on its image.
- An answer's *score* is the posterior probability that it is wrong.
- A *verdict* is the true value of an item, as a person who reviews it says.

Start with `judge_answers`, which calls most of the rest.
"""
