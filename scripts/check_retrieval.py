"""Checks a small RAG flow through the openai SDK, and the other clients' embeddings, on one server."""

import math
import unittest
from typing import Any

import ollama
import openai
from huggingface_hub import InferenceClient
from served import serve

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "What is the name of the lighthouse keeper's dog?"
PASSAGES = [
    "The ferry leaves the harbour at seven each morning.",
    "The lighthouse keeper paints the tower white every spring.",
    "The lighthouse keeper has a dog. The dog's name is Biscuit.",
    "Dogs are not allowed on the beach in summer.",
    "The bakery sells rye bread on Saturdays.",
    "The keeper of the lighthouse rows to the village for supplies.",
]


def url() -> str:
    return serve(CHAT, "--embedding-model", EMBEDDER, "--rerank-model", RERANKER)


class Retrieval(unittest.TestCase):
    def setUp(self) -> None:
        self.client = self.enterContext(openai.OpenAI(base_url=f"{url()}/v1", api_key="none", max_retries=0))

    def embed(self, texts: list[str], **options: Any) -> list[list[float]]:
        answer = self.client.embeddings.create(model=EMBEDDER, input=texts, **options)
        return [entry.embedding for entry in answer.data]

    def test_embed_rerank_and_answer(self) -> None:
        query, *vectors = self.embed([QUESTION, *PASSAGES])
        nearest = sorted(range(len(PASSAGES)), key=lambda index: math.dist(query, vectors[index]))[:4]
        candidates = [PASSAGES[index] for index in reversed(nearest)]
        body = {"model": RERANKER, "query": QUESTION, "documents": candidates}
        ranking: Any = self.client.post("/rerank", body=body, cast_to=object)
        best, second = ranking["results"][:2]
        self.assertEqual(candidates[best["index"]], PASSAGES[2])
        self.assertTrue(1 > best["relevance_score"] > second["relevance_score"] > 0)

        messages: list[Any] = [{"role": "user", "content": f"{candidates[best['index']]}\n\n{QUESTION}"}]
        answer = self.client.chat.completions.create(
            model=CHAT, messages=messages, temperature=0, max_tokens=40
        )
        self.assertIn("Biscuit", answer.choices[0].message.content or "")
        self.assertEqual([model.id for model in self.client.models.list()], [CHAT, EMBEDDER, RERANKER])

    def test_every_client_gets_the_same_vector(self) -> None:
        (expected,) = self.embed([QUESTION])
        with ollama.Client(url()) as client:
            others = [
                client.embed(EMBEDDER, QUESTION).embeddings[0],
                client.embeddings(EMBEDDER, QUESTION).embedding,
            ]
            self.assertEqual(client.show(EMBEDDER).capabilities, ["embedding"])
        others += self.embed([QUESTION], encoding_format="float")
        others += InferenceClient(f"{url()}/embed").feature_extraction(QUESTION).tolist()
        self.assertEqual(len(expected), 384)
        for vector in others:
            self.assertLess(math.dist(vector, expected), 1e-6)

    def test_a_text_that_is_too_long_raises_the_sdks_error(self) -> None:
        with self.assertRaisesRegex(openai.BadRequestError, "302 tokens.*256"):
            self.embed(["word " * 300])


if __name__ == "__main__":
    unittest.main(warnings="ignore")
