import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ismt.config import default_config
from ismt.config_files import flatten, get_key, load_config, set_key, stored_config
from ismt.errors import UserError


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("ISMT.UNLABELED_WEIGHT", "2", 2.0),
        ("SOLVER.BASE_LR", "1e-4", 0.0001),
        ("ISMT.SUPERVISED_TWIN", "true", True),
        ("DATASETS.TRAIN", "my data/labels.json", ("my data/labels.json",)),
        ("DATASETS.TRAIN", "('a', 'b')", ("a", "b")),
        ("DATASETS.TEST", "", ()),
        ("INPUT.MIN_SIZE_TRAIN", "96", (96,)),
        ("OUTPUT_DIR", "2024", "2024"),
    ],
)
def test_an_override_takes_the_type_of_its_key(key, text, value):
    found = get_key(load_config("quickstart.yaml", [key, text]), key)
    assert found == value and type(found) is type(value)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(sorted(dict(flatten(default_config())))), st.text("0123.e-()[]{}:,' Truea", max_size=8))
def test_any_text_sets_a_key_or_is_refused(key, text):
    cfg = default_config()
    before = get_key(cfg, key)
    try:
        set_key(cfg, key, text)
    except UserError as error:
        assert key in str(error) and get_key(cfg, key) == before
    else:
        assert before is None or type(get_key(cfg, key)) is type(before)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "plain YAML"),
        ("- a list", "plain YAML"),
        ("SOLVER: {", "plain YAML"),
        ("_BASE_: mine.yaml", "plain YAML"),
        ("_BASE_: absent.yaml", "absent.yaml"),
        ("SOLVER: {MAXITER: 3}", "no setting SOLVER.MAXITER"),
        ("SOLVER: 3", "sub-keys"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, phrase):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=f"mine.yaml.*{phrase}"):
        load_config(tmp_path / "mine.yaml")


def test_a_config_never_runs_code(tmp_path):
    text = f"SEED: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']"
    (tmp_path / "mine.yaml").write_text(text)
    for read, source in ((load_config, tmp_path / "mine.yaml"), (stored_config, text)):
        with pytest.raises(UserError, match="plain YAML"):
            read(source)
    assert not (tmp_path / "ran").exists()


def test_a_file_saved_on_windows_loads(tmp_path):
    (tmp_path / "mine.yaml").write_bytes("\ufeffSOLVER:\r\n  MAX_ITER: 7\r\n".encode())
    assert load_config(tmp_path / "mine.yaml").SOLVER.MAX_ITER == 7


def test_a_dumped_config_loads_again_with_the_keys_of_a_newer_detectron2(tmp_path):
    cfg = load_config("small/ismt_plus.yaml")
    text = cfg.dump() + "FLOAT32_PRECISION: ''\n"
    (tmp_path / "config.yaml").write_text(text)
    for loaded in (load_config(tmp_path / "config.yaml"), stored_config(text)):
        assert yaml.safe_load(loaded.dump()) == yaml.safe_load(cfg.dump())
