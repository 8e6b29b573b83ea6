"""POST /v1/classify, in vLLM's form."""

from typing import Any

from starlette.responses import Response

from ovswap.api.http.replies import json_reply
from ovswap.api.openai.envelope import envelope
from ovswap.inference.classification.classifying import ClassifyParameters, classify
from ovswap.inference.request_context import RequestContext


class ClassifyRequest(ClassifyParameters):
    unsupported = {**ClassifyParameters.unsupported, "messages": ()}

    model: str
    input: str | dict[str, Any] | list[Any]


async def classify_inputs(ctx: RequestContext, body: ClassifyRequest) -> Response:
    result = await classify(ctx, body.input if isinstance(body.input, list) else [body.input], body)
    data: list[dict[str, Any]]
    if result.entities is None:
        data = [
            {"index": at, "label": best.label, "probs": scores, "num_classes": len(scores)}
            for at, (scores, (best,)) in enumerate(zip(result.scores, result.best(1), strict=True))
        ]
    else:
        data = [{"index": at, "entities": each} for at, each in enumerate(result.entities)]
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens, "completion_tokens": 0}
    return json_reply({**envelope("classify", "list", ctx), "data": data, "usage": usage})
