"""Checks that agents' clients work against the real server, with a model that chooses its own calls."""

import base64
import enum
import json
import os
import unittest
import unittest.mock
from typing import Any

import anthropic
import ollama
import openai
import pydantic_ai
from pydantic import BaseModel, TypeAdapter
from served import VISION_MODEL, red_circle, serve

MODEL = "ibm-granite/granite-4.0-350m"
SYSTEM = "You are a helpful assistant. Use the tools that you are given."
QUESTION = "What is the weather in Boston right now?"
RESULT = '{"celsius": 17, "sky": "cloudy"}'
FUNCTION: dict[str, Any] = {"name": "get_weather", "description": "Get the current weather in a city."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CHAT_TOOLS: Any = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}]
RESPONSES: Any = {
    "model": "any",
    "instructions": SYSTEM,
    "tools": [{"type": "function", **FUNCTION, "parameters": SCHEMA, "strict": False}],
    "temperature": 0,
    "max_output_tokens": 100,
}
MESSAGES: Any = {
    "model": "any",
    "system": SYSTEM,
    "tools": [FUNCTION | {"input_schema": SCHEMA}],
    "extra_body": {"temperature": 0},
    "max_tokens": 100,
}
CITIES = ["Boston", "Oslo", "Lima", "Cairo", "Tokyo"]
# A turn may compute this many tokens of the previous prompt again.
MOST_RECOMPUTED = 64
# With default settings the model samples, and now and then makes no call.
AGENT_TRIES = 6


class Weather(BaseModel):
    city: str
    celsius: int


class Sky(enum.Enum):
    CLEAR = "clear"
    CLOUDY = "cloudy"


class Report(BaseModel):
    hours: dict[Sky, int]
    cities: set[str]


class Clients(unittest.TestCase):
    model = MODEL

    def setUp(self) -> None:
        self.url = serve(self.model)
        self.openai = self.enterContext(
            openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        )
        self.anthropic = self.enterContext(
            anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)
        )

    def check_cache(self, usages: list[tuple[int, int]]) -> None:
        """Takes each turn's prompt tokens and cached tokens."""
        missed = [before - cached for (before, _), (_, cached) in zip(usages, usages[1:], strict=False)]
        print(f"prompts of {[tokens for tokens, _ in usages]} tokens; recomputed of the one before: {missed}")
        self.assertLessEqual(max(missed), MOST_RECOMPUTED)


class Responses(Clients):
    def created(self, items: list[Any], **more: Any) -> Any:
        response = self.openai.responses.create(**RESPONSES | more, input=items)
        return openai.types.responses.Response.model_validate(response.to_dict())

    def streamed(self, items: list[Any]) -> Any:
        with self.openai.responses.stream(**RESPONSES, input=items) as stream:
            return stream.get_final_response()

    def run_call(self, items: list[Any], response: Any, city: str = "Boston") -> None:
        [call] = response.output
        self.assertEqual((call.name, json.loads(call.arguments)), ("get_weather", {"city": city}))
        items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]

    def test_a_round_trip_created_and_streamed(self) -> None:
        answers = []
        for ask in (self.created, self.streamed):
            items: list[Any] = [{"role": "user", "content": QUESTION}]
            self.run_call(items, ask(items))
            answers.append(ask(items).output_text)
        self.assertIn("17", answers[0])
        self.assertEqual(*answers)

    def test_a_round_trip_parsed(self) -> None:
        class get_weather(BaseModel):
            """Get the current weather in a city."""

            city: str

        request = RESPONSES | {"tools": [openai.pydantic_function_tool(get_weather)]}
        items: list[Any] = [{"role": "user", "content": QUESTION}]
        first: Any = self.openai.responses.parse(**request, input=items)
        self.assertEqual(first.output[0].parsed_arguments, get_weather(city="Boston"))
        self.run_call(items, first)
        second = self.openai.responses.parse(**request, input=items, text_format=Weather)
        self.assertEqual(second.output_parsed, Weather(city="Boston", celsius=17))

    def test_every_event_has_the_sdks_type(self) -> None:
        adapter: Any = TypeAdapter(openai.types.responses.ResponseStreamEvent)
        for question, tokens, last in [(QUESTION, 100, "completed"), ("Tell me a story.", 5, "incomplete")]:
            request = RESPONSES | {"input": question, "max_output_tokens": tokens, "stream": True}
            events = [
                adapter.validate_python(event.to_dict()) for event in self.openai.responses.create(**request)
            ]
            self.assertEqual(events[-1].type, f"response.{last}")

    def test_a_tool_loop_stays_in_the_cache(self) -> None:
        items: list[Any] = []
        usages = []
        for city in CITIES:
            items.append({"role": "user", "content": f"What is the weather in {city} right now?"})
            call = self.streamed(items)
            self.run_call(items, call, city)
            answer = self.created(items)
            items += answer.output
            usages += [
                (r.usage.input_tokens, r.usage.input_tokens_details.cached_tokens) for r in (call, answer)
            ]
        self.check_cache(usages)

    def test_a_keyword_that_cannot_be_enforced_is_named_or_refused(self) -> None:
        def ask(strict: bool) -> Any:
            form = {
                "type": "json_schema",
                "name": "Report",
                "schema": Report.model_json_schema(),
                "strict": strict,
            }
            request = RESPONSES | {"tools": [], "text": {"format": form}}
            return self.openai.responses.with_raw_response.create(
                **request, input="Oslo was cloudy for 3 hours."
            )

        reply = ask(strict=False)
        self.assertEqual(reply.headers["x-unenforced-keywords"], "uniqueItems at #/properties/cities")
        Report.model_validate_json(reply.parse().output_text)
        with self.assertRaisesRegex(openai.BadRequestError, "uniqueItems"):
            ask(strict=True)


class Messages(Clients):
    def created(self, messages: list[Any]) -> Any:
        message = self.anthropic.messages.create(**MESSAGES, messages=messages)
        return anthropic.types.Message.model_validate(message.to_dict())

    def streamed(self, messages: list[Any]) -> Any:
        with self.anthropic.messages.stream(**MESSAGES, messages=messages) as stream:
            return stream.get_final_message()

    def run_call(self, messages: list[Any], message: Any, city: str = "Boston") -> None:
        [call] = message.content
        self.assertEqual(
            (message.stop_reason, call.name, call.input), ("tool_use", "get_weather", {"city": city})
        )
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]

    def test_a_round_trip_created_and_streamed(self) -> None:
        answers = []
        for ask in (self.created, self.streamed):
            messages: list[Any] = [{"role": "user", "content": QUESTION}]
            self.run_call(messages, ask(messages))
            answer = ask(messages)
            self.assertEqual(answer.stop_reason, "end_turn")
            answers.append(answer.content[0].text)
        self.assertIn("17", answers[0])
        self.assertEqual(*answers)

    def test_every_event_has_the_sdks_type(self) -> None:
        adapter: Any = TypeAdapter(anthropic.types.RawMessageStreamEvent)
        for question, tokens, reason in [(QUESTION, 100, "tool_use"), ("Tell me a story.", 5, "max_tokens")]:
            request = MESSAGES | {"messages": [{"role": "user", "content": question}], "max_tokens": tokens}
            stream = self.anthropic.messages.create(**request | {"stream": True})
            events = [adapter.validate_python(event.to_dict()) for event in stream]
            self.assertEqual((events[-2].delta.stop_reason, events[-1].type), (reason, "message_stop"))

    def test_a_tool_loop_stays_in_the_cache(self) -> None:
        messages: list[Any] = []
        usages = []
        for city in CITIES:
            messages.append({"role": "user", "content": f"What is the weather in {city} today?"})
            call = self.streamed(messages)
            self.run_call(messages, call, city)
            answer = self.created(messages)
            messages.append({"role": "assistant", "content": answer.content})
            for usage in (call.usage, answer.usage):
                usages.append(
                    (usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens)
                )
        self.check_cache(usages)

    def test_parse_and_an_error(self) -> None:
        request = MESSAGES | {
            "tools": [],
            "messages": [{"role": "user", "content": "It is 17 °C in Boston."}],
        }
        self.assertIsInstance(
            self.anthropic.messages.parse(**request, output_format=Weather).parsed_output, Weather
        )
        with self.assertRaisesRegex(anthropic.BadRequestError, "prompt is too long: ") as raised:
            self.created([{"role": "user", "content": "word " * 40_000}])
        self.assertTrue(raised.exception.request_id)


class AllDialects(Clients):
    def test_one_conversation_has_one_prompt_and_one_answer(self) -> None:
        name, arguments = FUNCTION["name"], {"city": "Boston"}
        user = {"role": "user", "content": QUESTION}

        def chat_messages(arguments: Any) -> list[Any]:
            call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}
            calling = {"role": "assistant", "content": "Let me look.", "tool_calls": [call]}
            result = {"role": "tool", "tool_call_id": "call_1", "content": RESULT}
            return [{"role": "system", "content": SYSTEM}, user, calling, result]

        request: Any = {"model": "any", "tools": CHAT_TOOLS, "temperature": 0, "max_tokens": 100}
        chat = self.openai.chat.completions.create(**request, messages=chat_messages(json.dumps(arguments)))
        tokens, text = chat.usage.prompt_tokens, chat.choices[0].message.content
        # Only a prompt with the same tokens finds all the whole blocks in the cache.
        expected = (tokens, (tokens - 1) // 32 * 32, text)

        items: Any = [
            user,
            {"role": "assistant", "content": "Let me look."},
            {"type": "function_call", "call_id": "call_1", "name": name, "arguments": json.dumps(arguments)},
            {"type": "function_call_output", "call_id": "call_1", "output": RESULT},
        ]
        response = self.openai.responses.create(**RESPONSES, input=items)
        usage = response.usage
        self.assertEqual(
            (usage.input_tokens, usage.input_tokens_details.cached_tokens, response.output_text), expected
        )

        use = {"type": "tool_use", "id": "call_1", "name": name, "input": arguments}
        messages: Any = [
            user,
            {"role": "assistant", "content": [{"type": "text", "text": "Let me look."}, use]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": RESULT}],
            },
        ]
        message = self.anthropic.messages.create(**MESSAGES, messages=messages)
        cached = message.usage.cache_read_input_tokens
        self.assertEqual((message.usage.input_tokens + cached, cached, message.content[0].text), expected)
        counted = self.anthropic.messages.count_tokens(
            model="any", system=SYSTEM, tools=MESSAGES["tools"], messages=messages
        )
        self.assertEqual(counted.input_tokens, tokens)

        # Ollama's client reorders the keys of a schema, so its route gets the same body as the others.
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 100}
        body = {
            "messages": chat_messages(arguments),
            "tools": CHAT_TOOLS,
            "options": options,
            "stream": False,
        }
        reply = ollama.ChatResponse.model_validate(
            self.openai.post(f"{self.url}/api/chat", body=body, cast_to=object)
        )
        self.assertEqual((reply.prompt_eval_count, reply.message.content), (tokens, text))
        print(f"a prompt of {tokens} tokens in each dialect")


class Pictures(Clients):
    model = VISION_MODEL

    def test_both_dialects_show_one(self) -> None:
        data, question = base64.b64encode(red_circle()).decode(), "What color is the circle?"
        parts = [
            {"type": "input_image", "image_url": f"data:image/png;base64,{data}", "detail": "auto"},
            {"type": "input_text", "text": question},
        ]
        request: Any = {"model": "any", "input": [{"role": "user", "content": parts}], "temperature": 0}
        text = self.openai.responses.create(**request, max_output_tokens=16).output_text
        self.assertIn("red", text.lower())
        blocks = [
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
            {"type": "text", "text": question},
        ]
        request = {"model": "any", "messages": [{"role": "user", "content": blocks}], "max_tokens": 16}
        message = self.anthropic.messages.create(**request, extra_body={"temperature": 0})
        self.assertEqual(message.content[0].text, text)


class PydanticAi(Clients):
    def test_an_agent_with_default_settings_completes_a_round_trip(self) -> None:
        environment = {"OPENAI_BASE_URL": f"{self.url}/v1", "OPENAI_API_KEY": "none"}
        self.enterContext(unittest.mock.patch.dict(os.environ, environment))
        agent = pydantic_ai.Agent("openai:granite")
        self.assertEqual(type(agent.model).__name__, "OpenAIResponsesModel")
        asked = []

        @agent.tool_plain
        def get_weather(city: str) -> str:
            """Get the current weather in a city."""
            asked.append(city)
            return RESULT

        outputs: list[str] = []
        while len(outputs) < AGENT_TRIES and not any("17" in output for output in outputs):
            outputs.append(agent.run_sync(QUESTION).output)
        print(f"tries: {len(outputs)}")
        self.assertIn("17", outputs[-1])
        self.assertIn("Boston", asked[-1])


if __name__ == "__main__":
    unittest.main(warnings="ignore")
