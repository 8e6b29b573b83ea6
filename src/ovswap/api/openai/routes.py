from fastapi import APIRouter

from ovswap.api.openai.chat import ChatRequest, chat_completions
from ovswap.api.openai.completions import CompletionRequest, completions
from ovswap.api.openai.listing import list_models, retrieve_model
from ovswap.api.routing import add_model_route

router = APIRouter(prefix="/v1", tags=["OpenAI"])
add_model_route(router, "/chat/completions", ChatRequest, chat_completions)
add_model_route(router, "/completions", CompletionRequest, completions)
router.add_api_route("/models", list_models)
router.add_api_route("/models/{name:path}", retrieve_model)
