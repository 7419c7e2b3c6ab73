"""Gives chosen requests random keys and values and a zero state, in place of minutes of prefill."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.decode_bench_connector import DecodeBenchConnector

FILLED = "filled"  # starts the id of such a request


class JetBenchConnector(DecodeBenchConnector):
    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int | None, bool]:
        if not request.request_id.startswith(FILLED):
            return 0, False
        return super().get_num_new_matched_tokens(request, computed)
