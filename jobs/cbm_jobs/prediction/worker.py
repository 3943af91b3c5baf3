"""Predicts for any number of images, one part at a time, so that the memory does not grow with them."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from cbm_core.answers.evidence import UseName
from cbm_core.inference.concept_maps import concept_maps
from cbm_core.inference.engine import InferenceEngine, Query, stacked_pixels
from cbm_core.inference.forward import NetworkOutput
from cbm_core.inference.results import ImageResult, LabelAndConcepts
from cbm_core.ranks import Ranks, Worker
from cbm_core.saved.model import SavedModel, move_to_device, with_inference_precision
from cbm_core.storage.files import Location
from cbm_distributed.worker.torch_settings import torch_threads
from cbm_jobs.answers.answer_tables import AnswerTable
from cbm_jobs.prediction.display import concept_columns, spot_cells, spreadsheet_row
from cbm_jobs.prediction.given_vectors import GivenVectors
from cbm_jobs.prediction.image_batches import ReadBatch, read_batches
from cbm_jobs.prediction.image_sources import GivenImages, ImageSource, PackedImages
from cbm_jobs.prediction.map_files import output_maps
from cbm_jobs.prediction.result_tables import as_table, table_columns
from cbm_jobs.prediction.tally import Tally
from cbm_shards.parallel import run_ahead

LARGEST_BATCH = 64
CPU_BATCH = 16  # for all but tiny images
TINY_SIDE = 32
PART_IMAGES = 1024
PART_NUMBERS = 2**21  # a model with very many classes or concepts gets smaller parts
# On a CPU, batches run side by side, each on its own thread. That is faster than sharing one batch between threads,
# and a result does not depend on the number of cores. More than this many would take too much memory.
MOST_LANES = 8
READERS_OF_A_BUCKET = 16
ImageList = GivenImages | GivenVectors | PackedImages


class PredictResult(ImageResult, total=False):
    """What `predict` returns for one image, or for one person's answers about it."""

    image: Any  # The path, the name in the data set, or the position of an image that was given in memory.
    annotator: str  # With a table of answers: who gave them, if the table says.
    truth: Any  # For a split: the commonest class or findings among the image's annotations, or their mean value.
    # For a split: the mean cross-entropy or squared error over the image's annotations. It is None if the model does
    # not know the class.
    loss: float | None
    maps: Any  # With maps: the picture's path, or by concept an array from 0 to 1.


@dataclass(frozen=True)
class PredictionTask:
    """What to predict. The arguments of `predict` have been checked and encoded."""

    images: ImageList
    use: UseName
    query: Query  # for an image without a row in `answers`
    answers: AnswerTable | None
    maps: bool | Location


class PredictedPart(NamedTuple):
    """The network's output for consecutive images."""

    positions: range
    sources: list[ImageSource]  # of the images that could be read
    output: NetworkOutput | None  # None if there are none
    maps: Tensor | None
    unreadable: list[str]


def cut_into_parts(images: int, model: SavedModel) -> list[range]:
    """Return the positions of each part's images. They do not depend on the workers, and so neither do the batches."""
    numbers = len(model.schema.label.names) + sum(concept.width for concept in model.schema.concepts)
    size = LARGEST_BATCH * max(1, min(PART_IMAGES, PART_NUMBERS // max(1, numbers)) // LARGEST_BATCH)
    return [range(start, min(start + size, images)) for start in range(0, images, size)]


class PartPredictor:
    """Carries out a task on one worker. It moves the model's encoder to that worker's device."""

    def __init__(self, task: PredictionTask, model: SavedModel, worker: Worker) -> None:
        """Prepare the model on the worker's device. Every rank must call this, since they agree on a precision."""
        self.task = task
        self.model = model
        self.worker = worker
        config = with_inference_precision(model.config, worker.ranks)
        move_to_device(model.predictor.encoder, config, Ranks(device=worker.ranks.device))  # no layer may communicate
        self.engine = InferenceEngine(model, model.answer_model if task.use == "evidence" else None)
        self._maps = concept_maps(model.predictor, model.schema, model.config.image_size) if task.maps else None
        is_large_on_cpu = worker.ranks.device.type == "cpu" and model.config.image_size > TINY_SIDE
        is_large_on_cpu &= not model.schema.embedding
        self._batch_size = CPU_BATCH if is_large_on_cpu else LARGEST_BATCH
        self._rows_of_answers = defaultdict(list)
        for row, image in enumerate(task.answers.images if task.answers else ()):
            self._rows_of_answers[image].append(row)

    @cached_property
    def columns(self) -> pa.Schema:
        """The columns of every `table`."""
        task = self.task
        return table_columns(
            self.engine,
            task.query,
            has_truth=isinstance(task.images, PackedImages),
            has_answers=task.answers is not None,
            has_annotators=bool(task.answers and task.answers.annotators),
            has_maps=bool(task.maps),
        )

    def predict(
        self, parts: list[range], on_progress: Callable[[int], None], stops_at_bad_image: bool = False
    ) -> Generator[PredictedPart, None, None]:
        """Run the network on the images of some parts. Reading and computing go on while the caller uses a part.

        Close the generator, since PyTorch's number of threads is changed until it ends.

        Args:
            parts: The positions of each part's images.
            on_progress: Gets the number of images that are done, after each batch.
            stops_at_bad_image: Whether to run the network no more after an image that cannot be read. The other images
                are still read, so that all bad ones are found.
        """
        images, size = self.task.images, self._batch_size
        batches = (
            [images.source(position, self.model) for position in part[start : start + size]]
            for part in parts
            for start in range(0, len(part), size)
        )
        readers = max(self.worker.decoders, READERS_OF_A_BUCKET if images.are_remote else 1)
        lanes, threads = self._share_threads(math.ceil(len(images) / size))
        with torch_threads(threads), closing(read_batches(self.model, batches, readers)) as read:
            jobs = self._jobs(read, stops_at_bad_image)
            with closing(run_ahead(jobs, lanes, 2 * lanes)) as finished:
                done = 0
                for part in parts:
                    sources, outputs, unreadable = [], [], []
                    for _ in range(0, len(part), size):
                        (batch_sources, batch_unreadable), output = next(finished)
                        sources += batch_sources if output else []
                        outputs += output
                        unreadable += batch_unreadable
                        done += len(batch_sources) + len(batch_unreadable)
                        on_progress(done)
                    maps = [maps for _, maps in outputs if maps is not None]
                    joined = NetworkOutput.joined([output for output, _ in outputs]) if outputs else None
                    yield PredictedPart(part, sources, joined, torch.cat(maps) if maps else None, unreadable)

    def _share_threads(self, batches: int) -> tuple[int, int]:
        """Return how many of the `batches` run side by side, and the threads of each."""
        threads = self.worker.training_threads
        most_lanes = 1 if self._maps else min(MOST_LANES, batches)  # maps put hooks on the shared network
        each = math.ceil(threads / most_lanes)
        return threads // each, each

    def _jobs(
        self, batches: Iterable[ReadBatch], stops_at_bad_image: bool
    ) -> Iterator[tuple[tuple[list[ImageSource], list[str]], list[Callable[[], tuple[NetworkOutput, Tensor | None]]]]]:
        """Yield for each batch its readable and unreadable images, and the work on it, if there is any."""
        has_stopped = False
        for batch in batches:
            has_stopped |= stops_at_bad_image and bool(batch.unreadable)
            is_run = batch.sources and not has_stopped
            yield (batch.sources, batch.unreadable), [partial(self._run_batch, batch)] if is_run else []

    def _run_batch(self, batch: ReadBatch) -> tuple[NetworkOutput, Tensor | None]:
        """Return the network's output for a batch, and its maps if they are wanted."""
        torch.get_num_threads()  # a new thread takes over PyTorch's number of threads only when it is asked for it
        maps = self._maps(stacked_pixels(batch.inputs).to(self.model.device)) if self._maps else None
        return self.engine.run_network(batch.inputs, self._batch_size), maps

    def results(self, part: PredictedPart) -> Iterator[tuple[ImageSource, PredictResult]]:
        """Yield a result for each image of a `part`, or for each person who has answered about it."""
        for position, source in enumerate(part.sources):
            assert part.output is not None
            output = part.output.for_image(position)
            image_maps = None
            for annotator, query in self._queries(source):
                prediction = self.engine.answer_query(output, query, list_answers=self.task.answers is not None)
                result = _with_source(prediction, source, annotator)
                if part.maps is not None:
                    uncorrected = prediction.get("uncorrected", prediction)
                    maps = part.maps[position]
                    image_maps = image_maps or output_maps(self.model, self.task.maps, source, maps, uncorrected)
                    result["maps"] = image_maps
                yield source, result

    def _queries(self, source: ImageSource) -> Iterator[tuple[str | None, Query]]:
        """Yield each person who has answered about an image, with their query, or else the task's own query."""
        table = self.task.answers
        rows = self._rows_of_answers.get(str(source.name))
        if table is None or not rows:
            yield None, self.task.query
            return
        for row in rows:
            query = self.task.query._replace(answers=table.answers[row : row + 1], is_asked=table.is_asked[[row]])
            yield table.annotators[row] if table.annotators else None, query

    def table(self, part: PredictedPart) -> tuple[pa.Table, Tally]:
        """Return the `spreadsheet_row` of each of a part's results as a table, and their tally."""
        task = self.task
        needs_whole_results = task.query.explain or task.use == "evidence" or task.answers or task.maps
        if needs_whole_results or self.model.schema.label.findings or part.output is None:
            rows = [spreadsheet_row(result, self.model.schema.concepts) for _, result in self.results(part)]
            arrays: dict[str, Any] = {}
        else:
            rows, arrays = self._rows_and_arrays(part.sources, part.output)
        tally = Tally(unreadable=part.unreadable)
        tally.count(rows)
        return as_table(self.columns, rows, arrays), tally

    def _rows_and_arrays(
        self, sources: list[ImageSource], output: NetworkOutput
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Return the columns of the classes and concepts as arrays, and the others as rows.

        A dict of 1,000 classes for each image would take longer than a GPU takes for the image.
        """
        schema = self.model.schema
        batch = self.engine.answer_batch(output, self.task.query)
        arrays: dict[str, Any] = {}
        if batch.concepts is not None:
            arrays |= dict(zip(concept_columns(schema.concepts), batch.concepts.T, strict=True))
        if batch.probabilities is not None:
            arrays |= dict(zip([f"class: {name}" for name in schema.label.classes], batch.probabilities.T, strict=True))
            arrays["probability"] = batch.probabilities.max(1)
        class_numbers = {name: number for number, name in enumerate(schema.label.classes)}
        rows = []
        for position, (source, result) in enumerate(zip(sources, batch.results, strict=True)):
            if batch.probabilities is not None:  # the loss needs those of the true classes
                known = class_numbers.keys() & source.labels
                result["probabilities"] = {name: batch.probabilities[position, class_numbers[name]] for name in known}
            rows.append({**_with_source(result, source, None), **spot_cells(result)})
        return rows, arrays


def _with_source(prediction: ImageResult, source: ImageSource, annotator: str | None) -> PredictResult:
    """Return the prediction with the image's name, the annotator, and for a split the truth and the loss."""
    result: PredictResult = {"image": source.name}
    if annotator is not None:
        result["annotator"] = annotator
    if source.labels:
        result["truth"] = source.truth
        if "label" in prediction:
            result["loss"] = _mean_loss(prediction, source.labels)
    return {**result, **prediction}


def _mean_loss(prediction: LabelAndConcepts, labels: list[Any]) -> float | None:
    """Return the mean loss over an image's `labels`, or None if one of them is a class that the model does not know."""
    if "probabilities" not in prediction:
        return fmean((prediction["label"] - label) ** 2 for label in labels)
    probabilities = prediction["probabilities"]
    if isinstance(labels[0], dict):  # the mean over the findings that the model and the row both have
        pairs = [(p, row.get(name)) for row in labels for name, p in probabilities.items()]
        of_truth = [p if value else 1 - p for p, value in pairs if value is not None]
        return fmean(-math.log(max(p, sys.float_info.min)) for p in of_truth) if of_truth else None
    if any(label not in probabilities for label in labels):
        return None
    return fmean(-math.log(max(probabilities[label], sys.float_info.min)) for label in labels)
