"""The job's `mix` and `lr` sections."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from headrace.job.values import MAX_STEPS, AnyCase, Section, StepCount, Whole

Schedule = Literal[
    "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial", "inverse_sqrt", "wsd"
]
DECAYING = ("linear", "cosine", "cosine_with_restarts", "polynomial", "wsd")


class Mix(Section):
    mode: Annotated[Literal["shuffled", "sequential", "together", "weighted"], AnyCase] = Field(
        "shuffled", description="How the sources share a run."
    )
    fillup: bool = Field(False, description="Smaller sources restart until they have as many rounds as the largest.")
    unit: Annotated[Literal["tokens", "rows", "batches"], AnyCase] = Field(
        "tokens", description="What the weights of `weighted` share out."
    )
    temperature: Annotated[float, Field(ge=0.01, le=1e6)] | None = Field(
        None, description="Shares follow weight^(1/temperature). If no source has a weight, its size is its weight."
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_mode(cls, given: Any) -> Any:
        return {"mode": given} if isinstance(given, str) else given


class LearningRate(Section):
    schedule: Annotated[Schedule, AnyCase] = Field(
        "constant", description="The curve of `step.lr_factor`. With a warm-up, the default is `constant_with_warmup`."
    )
    warmup_steps: Annotated[Whole, Field(ge=0, le=MAX_STEPS)] | None = Field(None, description="Steps of warm-up.")
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = Field(
        None, description="Warm-up as a share of all steps, rounded down."
    )
    steps: StepCount | None = Field(None, description="The length of the curve. Default: the run's true step count.")
    cycles: Annotated[float, Field(gt=0, le=1e6)] | None = Field(
        None, description="Waves of `cosine` (default 0.5), or cycles of `cosine_with_restarts` (default 1)."
    )
    power: Annotated[float, Field(gt=0, le=1e3)] = Field(1, description="The exponent of `polynomial`.")
    end_ratio: Annotated[float, Field(ge=0, lt=1)] = Field(0, description="The factor that a decay ends at.")
    decay: Annotated[Literal["linear", "cosine", "sqrt"], AnyCase] = Field(
        "cosine", description="For `wsd` (warm-up, stable, decay): the shape of the decay."
    )
    decay_steps: StepCount | None = Field(None, description="For `wsd`: the last steps, over which the rate decays.")
    decay_ratio: Annotated[float, Field(gt=0, le=1)] | None = Field(
        None, description="The same as a share of all steps, rounded down."
    )
    timescale: StepCount | None = Field(None, description="For `inverse_sqrt`. Default: the warm-up, or 10,000.")
    scale: Annotated[Literal["sqrt", "linear"], AnyCase] | None = Field(
        None, description="Also multiply by the ramp's value over its first value, or by the root of that."
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_schedule(cls, given: Any) -> Any:
        if isinstance(given, int | float) or (isinstance(given, str) and given[:1].isdigit()):
            raise ValueError(f"expected a schedule, found {given}; the rate itself is set on the optimizer")
        if isinstance(given, dict) and (given.get("warmup_steps") or given.get("warmup_ratio")):
            return {"schedule": "constant_with_warmup", **given}
        return {"schedule": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check(self) -> "LearningRate":
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise ValueError("set `warmup_steps` or `warmup_ratio`, not both")
        used_by = {
            "cycles": ("cosine", "cosine_with_restarts"),
            "power": ("polynomial",),
            "end_ratio": DECAYING,
            "timescale": ("inverse_sqrt",),
            **dict.fromkeys(("decay", "decay_steps", "decay_ratio"), ("wsd",)),
        }
        for key in self.stated(*used_by):
            if self.schedule not in used_by[key]:
                raise ValueError(f"`{key}` has no meaning with `{self.schedule}`; it serves {', '.join(used_by[key])}")
        if self.schedule == "wsd" and len(self.stated("decay_steps", "decay_ratio")) != 1:
            raise ValueError("`wsd` needs one of `decay_steps` and `decay_ratio`")
        return self

    @property
    def needs_length(self) -> bool:
        return self.steps is None and (self.schedule in DECAYING or bool(self.warmup_ratio))
