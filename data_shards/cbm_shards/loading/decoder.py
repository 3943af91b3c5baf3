"""The work of one decoder, on a thread or in a process: fill part of a batch with augmented pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

from cbm_core.augmentations import AugmentStep
from cbm_core.images.decoding import Pixels
from cbm_shards.format.stored_images import StoredImages
from cbm_shards.hashed_rng import Indices
from cbm_shards.images.augment import plan_views
from cbm_shards.images.image_reader import Renderer

PIXELS_AT_ONCE = 2**17  # about what a core's cache holds


@dataclass(frozen=True)
class Decoder:
    """Everything that is needed to turn images' positions into augmented pixels."""

    images: StoredImages
    renderer: Renderer
    steps: Sequence[AugmentStep]
    seed: int

    def fill(self, samples: Indices, epoch: int, out: Pixels) -> None:
        """Decode the images `samples`, augment them for `epoch`, and write them into `out`, (B, size, size, 3)."""
        size = out.shape[1]
        views = plan_views(self.steps, size, self.seed, epoch, samples, self.images)
        at_once = max(1, PIXELS_AT_ONCE // size**2)
        for part in (slice(start, start + at_once) for start in range(0, len(samples), at_once)):
            part_views = views.part(part)
            self.renderer.render(samples[part], part_views.crops, out[part])
            part_views.apply_edits(out[part])

    def prefetch(self, shards: Sequence[int]) -> None:
        """Start downloading the shards with the numbers `shards`, if they are in a bucket."""
        for shard in shards:
            self.images.shards[shard].prefetch()
