#!/usr/bin/env bash
# Sends requests made from the OpenAPI document, valid and not, to a server of its own on loopback.
# None may get a 5xx. Usage: check-openapi.sh BINARY [EXAMPLES for each route] [SEED]
# With EXAMPLES, it also tries the boundary values of every field, which takes minutes.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/server.sh"

# A text-only model fetches no image addresses, and a short context keeps the answers short.
start_server "$1" --model-id "$root/integration-tests/fixtures/tiny-llama" --threads 1 --max-total-tokens 192 \
    --embedding-model "$root/integration-tests/fixtures/retrieval/bert" --rerank-model "$root/integration-tests/fixtures/retrieval/bert-reranker"
(cd "$work" && schemathesis run "$url/api-doc/openapi.json" --url "$url" --checks not_a_server_error \
    --phases "examples,${2:+coverage,}fuzzing" --max-examples "${2:-15}" --seed "${3:-1}" --request-timeout 60 \
    --suppress-health-check all --warnings off) || fail "schemathesis found a fault"
! grep -E 'status=(5|424)|ERROR' "$log" || fail "the server logged a failure"
echo "$(grep -c 'status=' "$log") requests, $(grep -c 'status=200' "$log") of them answered with 200, and no 5xx"
stop_server
