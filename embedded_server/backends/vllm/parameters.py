"""The sampling parameters that the `transformers` engine honours, with vLLM's names, defaults and ranges."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from repotool.spelling import near_miss

_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Sampling(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(16, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: float = Field(1.0, gt=0)
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = Field(None, ge=0, le=20)
    stop: list[Annotated[str, Field(min_length=1)]] = []
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value or []


def read_sampling(parameters: dict[str, Any], vocabulary: int) -> Sampling:
    """Raises ValueError. A parameter that would be without effect is refused."""
    try:
        sampling = Sampling.model_validate(parameters)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        if fault["type"] != "extra_forbidden":
            raise ValueError(f"The sampling parameter {name} is {fault['input']!r}. {fault['msg']}.") from None
        meant = near_miss(name, Sampling.model_fields, 0.7)
        advice = f"Did you mean '{meant}'?" if meant else f"It has: {', '.join(Sampling.model_fields)}."
        raise ValueError(f"The transformers engine has no sampling parameter '{name}'. {advice}") from None
    if sampling.max_tokens and sampling.min_tokens > sampling.max_tokens:
        raise ValueError(f"min_tokens is {sampling.min_tokens}, and max_tokens only {sampling.max_tokens}.")
    for token in [*(sampling.logit_bias or ()), *(sampling.stop_token_ids or ())]:
        if not 0 <= token < vocabulary:
            raise ValueError(f"There is no token {token}: the vocabulary has {vocabulary}.")
    return sampling
