"""Which of a model's outputs an explainer explains, and how that follows from the form's."""

from __future__ import annotations

from typing import Any

from shapquad.core.bending import Bend
from shapquad.core.responses import response_of
from shapquad.models.links import Link, NoResponse
from shapquad.models.reading import Reading


class ExplainedOutput:
    """The caller's `output`, for one model.

    Attributes:
        reading: The reading whose form is played: the model's own, or that of its exact response.
        response: The function of that form's output that is explained, or None for the output.
        offset_link: The link through which offsets act on an exact response. Otherwise None.
        is_curved: Whether it is no sum of the form's terms, because of a response or a head.
        description: The fields of a result that say what is explained.
    """

    def __init__(self, reading: Reading, output: str) -> None:
        if output != "raw" and isinstance(reading.outputs.link, NoResponse):
            reading = reading.exact_response or reading
        self.reading, self._own_reading, outputs = reading, reading, reading.outputs
        self.offset_link: Link | None = None
        if output == "response" and reading.exact_response is not None:
            assert isinstance(outputs.link, Link)
            self.reading, self.offset_link = reading.exact_response, outputs.link
        self.response = None if self.offset_link else response_of(reading, output)
        self.is_curved = self.response is not None or self.reading.form.head is not None
        self.n_outputs = (self.response or reading.form).n_outputs
        is_one_loss = output == "log_loss" and self.n_outputs == 1
        self.has_output_axis = reading.form.has_output_axis and not is_one_loss
        # Results show two class outputs as one, which is right only if they are one target's.
        is_two_targets = reading.form.n_outputs == 2 and len(outputs.classes or ()) != 2
        scale = outputs.scale if output == "raw" else outputs.response_scale
        self.description: dict[str, Any] = {
            "output_names": None if is_one_loss else outputs.names,
            "is_classifier": outputs.is_classifier and not is_one_loss and not is_two_targets,
            "classes": outputs.classes,
            "class_total": outputs.class_total(output),
            "log_rate": outputs.log_rate(output),
            "output": output,
            "scale": scale if self.response is None else self.response.scale,
        }

    @property
    def bend(self) -> Bend:
        return Bend(self.reading.form.head, self.response, self.n_outputs, self.offset_link)

    def require_no_need_of_background(self) -> None:
        """For a caller who has given none."""
        reading = self._own_reading
        scale, output = self.description["scale"], self.description["output"]
        if reading.needs_background:
            raise ValueError(
                f"This model needs a background, since {reading.needs_background}. Pass the "
                f"training rows or a sample of them, as in sq.explain(model, X, background)."
            )
        if self.is_curved:
            way_out = "" if reading.form.head else ' Without one, use output="raw".'
            raise ValueError(
                f"This model's {scale} is not a sum, so explaining it needs a background: "
                f"rows to compare with. Pass the training rows or a sample of them, as in "
                f'sq.explain(model, X, background, output="{output}").{way_out}'
            )
