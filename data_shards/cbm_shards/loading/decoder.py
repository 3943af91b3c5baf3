"""What a decoder does, on a thread or in a process: fill part of a batch with augmented pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

from cbm_core.augmentations import Step
from cbm_core.images.decoding import Pixels
from cbm_shards.format.stored_images import StoredImages
from cbm_shards.hashed_rng import Indices
from cbm_shards.images.augment import plan_views
from cbm_shards.images.image_reader import Renderer

PIXELS_AT_ONCE = 2**17  # about what a core's cache holds


@dataclass(frozen=True)
class Decoder:
    images: StoredImages
    renderer: Renderer
    steps: Sequence[Step]
    seed: int

    def fill(self, samples: Indices, epoch: int, out: Pixels) -> None:
        size = out.shape[1]
        views = plan_views(self.steps, size, self.seed, epoch, samples, self.images)
        each = max(1, PIXELS_AT_ONCE // size**2)
        for part in (slice(start, start + each) for start in range(0, len(samples), each)):
            own = views.part(part)
            self.renderer.render(samples[part], own.crops, out[part])
            own.finish(out[part])

    def expect(self, shards: Sequence[int]) -> None:
        for shard in shards:
            self.images.shards[shard].expect()
