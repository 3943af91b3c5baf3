"""Answers requests that come over a network, each with an image's bytes. `cbm serve` and the MLflow model use this."""

from typing import Any, cast

from cbm_core.answers.answer_file import check_use, has_answer_model
from cbm_core.answers.evidence import USES, UseName
from cbm_core.errors import UserError, check_choice
from cbm_core.images.uploads import check_upload
from cbm_core.inference.engine import InferenceEngine, LoadedModel, ModelInput, Query
from cbm_core.models.bottleneck import Correctable


class PredictionService:
    """A model that stays loaded, and checks and encodes each request for its `engine`."""

    def __init__(self, model: LoadedModel, use: UseName | None = None) -> None:
        """`use` is how corrections count in a request that does not say. By default they are evidence."""
        self.model = model
        self.use = use
        weighs_answers = use == "evidence" or has_answer_model(model, model.folder)
        self.engine = InferenceEngine(model, model.answer_model if weighs_answers else None)
        self.takes_corrections = weighs_answers or isinstance(model.predictor, Correctable)

    def read_upload(self, name: str, content: bytes) -> ModelInput:
        """Check the format and size of the image file `content`, and prepare it. An error calls it `name`."""
        if not self.model.schema.embedding:
            check_upload(name, content)
        return self.model.prepare_image(content, name)

    def create_query(
        self,
        corrections: dict[str, Any] | None,
        use: str | None = None,
        explain: bool = True,
        min_accuracy: float | None = None,
    ) -> Query:
        """Encode what a request says about one image.

        Without corrections or a chosen use, the probabilities are the model's own, as `cbm predict` gives them. As
        evidence they would be calibrated by the answer model's temperature, even with no answer.

        Args:
            corrections: Values by the name of a concept or a group, if the request has any.
            use: "evidence" or "override", if the request says.
            explain: Whether the result should have an explanation.
            min_accuracy: The accuracy to promise, if any.

        Raises:
            UserError: If the model cannot take these corrections in this way.
        """
        use = use or self.use
        if corrections and use is None and min_accuracy is not None:
            self.create_query(corrections, "evidence", explain, min_accuracy)  # raises if there is no such promise
            raise UserError(
                "The promise with answers covers the whole questioning. So send use=evidence in every request about "
                "an image, also in the first."
            )
        if corrections:
            use = use or "evidence"
        if use is not None:
            check_choice("use", use, USES)
            if corrections:
                check_use(self.model, use)
        if use == "evidence" and self.engine.evidence is None:
            if corrections:
                raise UserError("The run has no model of how people answer. `cbm intervene RUN` writes one.")
            use = None
        return self.engine.create_query(corrections, cast(UseName | None, use), explain, min_accuracy)
