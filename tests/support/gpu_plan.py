"""What `pytest --gpu` does with which tests, by regular expressions that search their ids.

Nearly all of an operator test's time on a GPU goes to compiling its kernels' variants.
"""

# These run as an A100 too: its tilings, its integer e4m3, the encoder's fixed peak, chunks of 64.
AS_AN_A100 = (
    r"test_serving_sizes_are_right_and_repeatable\[plain-(17|300)-(16|64)-ampere",
    r"test_serving_sizes_are_right_and_repeatable\[fp8_ds_mla-(17|300)-(16|64)-(triton|ampere)",
    r"test_two_caches_of_every_length\[(fp8_dsv4-(8|70)-triton|plain-(8|70)-ampere)",
    r"test_fp8_logits_that_rise_in_one_head_alone\[ampere",
    r"test_a_token_without_slots_gives_zeros\[triton",
    r"test_every_(v4|finite_e4m3)_byte_decodes_exactly.*\[triton",
    r"test_a_value_that_is_not_finite_shows_as_nan\[.*(mla|dsv4|nope)-triton",
    r"test_it_shows_in_its_token_alone\[(triton|ampere)-3\]",
    r"test_every_byte_is_read_as_itself\[fp8_ds_mla-576-triton",
    r"test_ragged_groups_with_sinks\[options0-ampere",
    r"test_a_neighbours_bad_row_does_not_leak\[.*ampere",
    r"test_every_finite_e4m3_byte_scores_as_its_value\[.*triton",
    r"test_it_spoils_the_scores_of_its_key_or_token_alone\[triton",
    r"test_a_mixed_batch_at_serving_size\[64-64-triton",
    r"test_a_graph_captured_on_short_requests_serves_long_ones",
    r"test_it_is_the_norm_the_rope_and_the_rounding\[True-True-dtype0-triton",
    r"test_experts.py::test_against_float64\[(fp8_block-shapes1|mxfp4-shapes3)-triton",
    r"test_a_nan_byte_shows_in_the_tokens_of_its_expert\[gate_up.*triton",
    r"test_a_huge_value_under_a_logit_above_the_first_keys",
    r"test_logits_that_rise_along_the_keys\[triton",
    r"test_tower_sized_batches\[triton-(lengths0-80|lengths1-72)",
    r"test_logits_too_large_for_float32_give_the_answer_or_nan\[triton",
    r"test_a_window_with_sinks\[.*triton",
    r"test_a_real_layer_without_host_syncs\[.*2B",
    r"jet/test_operators.py::test_head_sizes\[128-256-triton",
    r"test_a_huge_memory_behind_a_tiny_decay\[triton",
    r"test_nothing_is_found\[memcheck-triton-(indexer|encoder)",
)

# The memory of the tests that need more than a worker's own GiB.
CLAIMS_GIB = {
    r"(past|beyond)_two_(billion|gigabytes|to_the_31)": 9,
    r"test_tower_sized_batches\[.*lengths1|test_a_tower_with_sinks": 7,
    r"test_(thousands_of_tokens|two_caches)_of_every_length\[.*70": 3,
    r"test_a_mixed_batch_at_serving_size|test_agreement_with_fla": 2,
    r"test_nothing_is_found": 1,
}

# The longest start first, so that none is left to run alone at the end.
FIRST = (
    r"glm53_gpu.*\[auto",
    r"TestRequests|test_nothing_is_found.*(two_caches|layer_steps)",
    r"_widths|_released|a100|glm53_gpu",
    r"test_nothing_is_found|test_random|_two_billion",
    r"test_in_chunks_of|test_torch_compile|test_two_adapters|TestWithDefaults",
)
