"""Checks that the openai, huggingface_hub and ollama clients work unchanged against the real server."""

import base64
import json
import unittest
from typing import Any, Literal

import ollama
import openai
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError, ValidationError
from pydantic import BaseModel, ConfigDict, Field
from served import VISION_MODEL, red_circle, serve

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION: list[Any] = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY: Any = {"model": "any", "temperature": 0, "max_tokens": 80}
GREEDY_OPTIONS = {"temperature": 0, "num_predict": 80}


class City(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(max_length=20)
    continent: Literal["Europe", "Asia", "Africa"]
    districts: int = Field(ge=0, le=100)
    capital: bool


def weather(city: str) -> str:
    """Gives the weather in a city.

    Args:
        city: The city's name.
    """
    return f"It is 31 degrees in {city}."


WEATHER: Any = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Gives the weather in a city.",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Oslo"]}},
            "required": ["city"],
        },
    },
}


class OpenAiSdk(unittest.TestCase):
    def connect(self, model: str) -> openai.OpenAI:
        return self.enterContext(openai.OpenAI(base_url=f"{serve(model)}/v1", api_key="none", max_retries=0))

    def setUp(self) -> None:
        self.client = self.connect(TEXT_MODEL)
        self.chat = self.client.chat.completions

    def test_the_stream_accumulator_rebuilds_the_unstreamed_answer(self) -> None:
        request = GREEDY | {"messages": QUESTION, "n": 2, "logprobs": True, "top_logprobs": 2}
        whole = self.chat.create(**request)
        openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
        with self.chat.stream(**request, stream_options={"include_usage": True}) as stream:
            rebuilt = stream.get_final_completion()
        self.assertIn("Paris", whole.choices[0].message.content)
        self.assertEqual(rebuilt.usage and rebuilt.usage.total_tokens, whole.usage.total_tokens)
        for ours, theirs in zip(rebuilt.choices, whole.choices, strict=True):
            self.assertEqual((ours.message.role, ours.message.content), ("assistant", theirs.message.content))
            self.assertEqual((ours.finish_reason, ours.logprobs), ("stop", theirs.logprobs))

    def test_parse_fills_a_pydantic_model(self) -> None:
        answer = self.chat.parse(**GREEDY, messages=QUESTION, response_format=City)
        self.assertIsInstance(answer.choices[0].message.parsed, City)

    def test_a_tool_round_trip(self) -> None:
        messages: list[Any] = [{"role": "user", "content": "How warm is it in Paris?"}]
        request = GREEDY | {"messages": messages, "tools": [WEATHER], "parallel_tool_calls": False}
        choice = self.chat.create(**request, tool_choice="required").choices[0]
        [call] = choice.message.tool_calls
        self.assertEqual((choice.finish_reason, call.function.name), ("tool_calls", "weather"))

        with self.chat.stream(**request, tool_choice="required") as stream:
            [streamed] = stream.get_final_completion().choices[0].message.tool_calls or []
        self.assertEqual(streamed.function.arguments, call.function.arguments)
        self.assertNotEqual(streamed.id, call.id)

        result = weather(**json.loads(call.function.arguments))
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        self.assertIn("31", self.chat.create(**request, tool_choice="none").choices[0].message.content)

    def test_an_image(self) -> None:
        url = f"data:image/png;base64,{base64.b64encode(red_circle()).decode()}"
        picture = {"type": "image_url", "image_url": {"url": url}}
        content = [picture, {"type": "text", "text": "What color is the circle?"}]
        request = GREEDY | {"messages": [{"role": "user", "content": content}], "max_tokens": 12}
        answer = self.connect(VISION_MODEL).chat.completions.create(**request)
        self.assertIn("red", answer.choices[0].message.content.lower())
        with self.assertRaisesRegex(openai.BadRequestError, r"messages\[0\].content\[0\]"):
            self.chat.create(**request)

    def test_completions_and_models(self) -> None:
        request = GREEDY | {
            "prompt": "The capital of France is",
            "max_tokens": 4,
            "echo": True,
            "logprobs": 1,
        }
        whole = self.client.completions.create(**request).choices[0]
        self.assertEqual("".join(whole.logprobs.tokens), whole.text)
        chunks = self.client.completions.create(**request, stream=True)
        self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), whole.text)
        self.assertEqual([model.id for model in self.client.models.list()], [TEXT_MODEL])

    def test_an_error_carries_its_message_and_code(self) -> None:
        messages: list[Any] = [{"role": "user", "content": "word " * 9000}]
        with self.assertRaisesRegex(openai.BadRequestError, "8191") as raised:
            self.chat.create(**GREEDY, messages=messages, stream=True)
        self.assertEqual(raised.exception.code, "context_length_exceeded")


class HuggingFaceClient(unittest.TestCase):
    def setUp(self) -> None:
        self.client: Any = self.enterContext(InferenceClient(serve(TEXT_MODEL), token="none"))

    def test_text_generation_with_details_and_streaming(self) -> None:
        request = {"prompt": "The capital of France is", "max_new_tokens": 6, "return_full_text": False}
        whole = self.client.text_generation(**request, details=True, decoder_input_details=True)
        self.assertIn("Paris", whole.generated_text)
        self.assertEqual((whole.details.finish_reason, whole.details.generated_tokens), ("length", 6))
        self.assertEqual("".join(token.text for token in whole.details.prefill), request["prompt"])

        events = list(self.client.text_generation(**request, details=True, stream=True))
        self.assertEqual([event.token.id for event in events], [token.id for token in whole.details.tokens])
        self.assertEqual(
            (events[-1].generated_text, events[-1].details.input_length), (whole.generated_text, 5)
        )
        self.assertEqual("".join(self.client.text_generation(**request, stream=True)), whole.generated_text)
        self.assertEqual(self.client.text_generation(**request), whole.generated_text)

    def test_a_grammar(self) -> None:
        grammar = {"type": "regex", "value": "[0-9]{4}"}
        year = self.client.text_generation("In the year ", grammar=grammar, return_full_text=False)
        self.assertRegex(year, "^[0-9]{4}$")

    def test_chat_completion_with_a_schema(self) -> None:
        schema = {"type": "json_schema", "json_schema": {"name": "City", "schema": City.model_json_schema()}}
        request = {"messages": QUESTION, "temperature": 0, "max_tokens": 80, "response_format": schema}
        whole = self.client.chat_completion(**request).choices[0].message.content
        City.model_validate_json(whole)
        chunks = self.client.chat_completion(**request, stream=True)
        self.assertEqual("".join(chunk.choices[0].delta.content or "" for chunk in chunks), whole)

    def test_errors_info_and_health(self) -> None:
        for stream in (False, True):
            with self.assertRaisesRegex(ValidationError, "parameters.top_p"):
                self.client.text_generation("Hi", top_p=2, stream=stream)
        with self.assertRaisesRegex(BadRequestError, "top_p"):
            self.client.chat_completion(QUESTION, top_p=2)
        with InferenceClient(serve(TEXT_MODEL), provider="hf-inference", token="none") as endpoint:
            self.assertEqual(endpoint.get_endpoint_info()["model_id"], TEXT_MODEL)
            self.assertTrue(endpoint.health_check())


class OllamaClient(unittest.TestCase):
    def setUp(self) -> None:
        self.client = self.enterContext(ollama.Client(serve(TEXT_MODEL)))

    def test_chat_and_generate_streamed_and_not(self) -> None:
        whole = self.client.chat("llama3", QUESTION, options=GREEDY_OPTIONS)
        self.assertIn("Paris", whole.message.content or "")
        lines = list(self.client.chat("llama3", QUESTION, options=GREEDY_OPTIONS, stream=True))
        self.assertEqual("".join(line.message.content or "" for line in lines), whole.message.content)
        self.assertEqual((lines[-1].done_reason, lines[-1].eval_count), ("stop", whole.eval_count))
        generated = self.client.generate("llama3", QUESTION[0]["content"], options=GREEDY_OPTIONS)
        self.assertEqual(generated.response, whole.message.content)

    def test_a_schema(self) -> None:
        answer = self.client.chat("any", QUESTION, format=City.model_json_schema(), options=GREEDY_OPTIONS)
        City.model_validate_json(answer.message.content or "")

    def test_a_tool_result_reaches_the_model(self) -> None:
        function = ollama.Message.ToolCall.Function(name="weather", arguments={"city": "Paris"})
        messages: list[Any] = [
            {"role": "user", "content": "How warm is it in Paris?"},
            ollama.Message(role="assistant", tool_calls=[ollama.Message.ToolCall(function=function)]),
            {"role": "tool", "tool_name": "weather", "content": weather("Paris")},
        ]
        answer = self.client.chat("any", messages, tools=[weather], options=GREEDY_OPTIONS)
        self.assertIn("31", answer.message.model_dump_json())

    def test_an_image_between_messages(self) -> None:
        messages: list[Any] = [
            {"role": "user", "content": "Consider this picture:"},
            {"role": "user", "images": [red_circle()]},
            {"role": "user", "content": "What color is the circle?"},
        ]
        with ollama.Client(serve(VISION_MODEL)) as client:
            answer = client.chat("any", messages, options={"temperature": 0, "num_predict": 12})
            self.assertIn("vision", client.show("any").capabilities or [])
        self.assertIn("red", (answer.message.content or "").lower())

    def test_the_catalog_and_an_error(self) -> None:
        self.assertEqual([model.model for model in self.client.list().models], [TEXT_MODEL])
        self.assertEqual([model.model for model in self.client.ps().models], [TEXT_MODEL])
        self.assertEqual((self.client.show("any").modelinfo or {})["general.architecture"], "llama")
        with self.assertRaisesRegex(ollama.ResponseError, "does not support thinking"):
            list(self.client.chat("any", QUESTION, think=True, stream=True))


if __name__ == "__main__":
    unittest.main(warnings="ignore")
