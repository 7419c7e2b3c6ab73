import pickle

import pytest

from shared_ops import JetBlockConfig, JetNemotronConfig
from shared_ops.hybrid import pipeline_stages, request_memory
from testbed.cases.jet_nemotron import config_dict

SECTIONS = "efficient_attention_config"
STATE_2B = 28_753_920


def config_of(size, **changes):
    return JetNemotronConfig(**config_dict(size) | changes)


def test_the_2b():
    config = config_of("2B")
    assert config.full_attention_layer_ids == [14, 19, 20, 21]
    assert len(config.linear_layer_ids) == 24
    assert [config.attention_window(i) for i in (19, 20)] == [None, 1152]
    assert (config.jet_block.head_v_dim, config.jet_block.norm_eps) == (256, 1e-5)
    assert config.rope_parameters["rope_theta"] == 1e6
    assert config.cache_params().mamba_cache_per_req == STATE_2B
    assert config.cache_params(tp_size=4).mamba_cache_per_req == STATE_2B // 4
    assert request_memory(config, 65_536).kv_bytes == 2 * (65_536 + 1152) * 1024


def test_the_4b():
    shape = config_of("4B").cache_params().shape
    assert (shape.conv, shape.temporal) == ([(4096, 3)], (16, 256, 128))


def test_omitted_keys_take_the_authors_defaults():
    block = config_of("tiny", **{SECTIONS: {"jet": {}, "swa": {"window_size": 4}}}).jet_block
    assert block == JetBlockConfig(expand_v=2, num_heads=6, head_dim=256, conv_size=4)


def test_a_config_survives_saving_and_pickling(tmp_path):
    config = config_of("4B")
    config.save_pretrained(tmp_path)
    for copy in (JetNemotronConfig.from_pretrained(tmp_path), pickle.loads(pickle.dumps(config))):
        assert copy.cache_params() == config.cache_params()
        assert copy.layer_types == config.layer_types


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["jet", "attn", "mamba", "swa"]}, r"layer_types\[2\].*'mamba'"),
        ({"layer_types": None}, "layer_types must be a list"),
        ({"num_hidden_layers": 5}, "4 entries, but num_hidden_layers is 5"),
        ({SECTIONS: {"swa": {"window_size": 4}}}, f"{SECTIONS} has no 'jet' section"),
        ({SECTIONS: {"jet": {}}}, f"{SECTIONS} has no 'swa' section"),
        ({SECTIONS: {"jet": {}, "swa": {}}}, r"swa\.window_size"),
        ({SECTIONS: {"jet": {"norm_eps": "small"}}}, r"jet\.norm_eps"),
        ({SECTIONS: {"jet": {"num_head": 3}}}, "unknown keys: num_head"),
        ({SECTIONS: {"jet": {"conv_size": 0}}}, r"jet\.conv_size"),
        ({SECTIONS: {"jet": {"expand_v": 1.3}}}, r"jet\.expand_v .* whole number"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_a_config_that_cannot_work_names_its_field(changes, message):
    with pytest.raises(ValueError, match=message):
        config_of("tiny", **changes)


@pytest.mark.parametrize(("ranks", "field"), [(8, r"jet\.num_heads"), (3, "num_key_value_heads")])
def test_heads_that_do_not_divide_are_named(ranks, field):
    with pytest.raises(ValueError, match=field):
        config_of("2B").check_tensor_parallel(ranks)


def test_a_pipeline_stage_is_charged_for_its_own_layers():
    """sglang#33666"""
    first, second = (request_memory(config_of("2B"), 100, pp_size=2, pp_rank=i) for i in (0, 1))
    assert (first.state_bytes, first.kv_bytes) == (STATE_2B // 24 * 14, 0)
    assert (second.state_bytes, second.kv_bytes) == (STATE_2B // 24 * 10, 4 * 100 * 1024)


@pytest.mark.parametrize(("engine", "sizes"), [("vllm", [9, 10, 9]), ("sglang", [9, 9, 10])])
def test_each_engine_places_the_odd_layer(engine, sizes):
    assert [len(stage) for stage in pipeline_stages(28, 3, engine)] == sizes
