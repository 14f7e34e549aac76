"""A secret is in no file, checkpoint, export or printed line, however it was given."""

import time
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from detfit import redaction
from detfit.config.compose import compose
from detfit.config.environment import note_as_own
from detfit.config.fields import Kind
from detfit.config.inherit import changes, inherit, typed_so_far
from detfit.errors import UserError
from detfit.redaction import redact
from harness import fault, run

SECRET = "hunter2-planted"
NOTIFY = "+callbacks.notify={_target_:a.B}"


@pytest.fixture(autouse=True)
def _planted(monkeypatch):
    monkeypatch.setenv("PLANTED", SECRET)
    monkeypatch.setenv("AS_JSON", f"{{key: {SECRET}}}")
    yield
    redaction.CONCEALED.clear()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://me@example.test:PW@host/a", "http://me@example.test:***@host/a"),
        ("https://me:P/W@P@W@host/db", "https://me:***@host/db"),
        ("https://me:12/PW@host", "https://me:***@host"),
        ("https://me:P#W?@host", "https://me:***@host"),
        ("redis://:PW@host:1", "redis://:***@host:1"),
        ("HTTPS://PW@host/a", "HTTPS://***@host/a"),
        ("https://host/a.jpg?X-Amz-Credential=PW&x=1", "https://host/a.jpg?***"),
        ("https://me:PW@[::1/a", "https://***"),
        ("simplecache::s3://me:PW@bucket/run", "simplecache::s3://me:***@bucket/run"),
        *((url, url) for url in ("abfs://box@account/run", "hf://a/b@main", "http://host:80/a", "file:///a?b=c")),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert redact(f"Cannot reach '{url}'. Mail me@example.test.") == f"Cannot reach '{shown}'. Mail me@example.test."


def test_long_text_is_redacted_in_linear_time():
    start = time.process_time()
    for text in ("a" * 10**6 + " a://", "a://" * 10**5, "a://" + "." * 10**6, "a://b:" + "/@" * 10**5):
        redact(text)
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    "settings",
    [
        (NOTIFY, "+callbacks.notify.anything=${oc.env:PLANTED}"),
        (NOTIFY, "+callbacks.notify.headers=[{x:'Bearer ${oc.env:PLANTED,none}'}]"),
        (NOTIFY, "+callbacks.notify.a=${oc.env:PLANTED}", "+callbacks.notify.b=x${callbacks.notify.a}"),
        (NOTIFY, "+callbacks.notify.a='${oc.env:UNSET,${oc.env:PLANTED}}'"),
        (NOTIFY, "+callbacks.notify.a='${oc.decode:${oc.env:AS_JSON}}'"),
        (NOTIFY, "+callbacks.notify.a=${oc.env:PLANTED}", "+callbacks.again=${callbacks.notify}"),
        ("+backbone._target_=a.B", "+backbone.login=${oc.env:PLANTED}"),
        ("+backbone._target_=a.B", f"+backbone.token={SECRET}"),
        ("logger=mlflow", "logger.tracking_uri='http://me:${oc.env:PLANTED}@127.0.0.1'"),
        (NOTIFY, "+callbacks.notify.url='https://127.0.0.1/hook?channel=ml&token=${oc.env:PLANTED}'"),
        ("logger=wandb", "logger.project=${oc.env:PLANTED}"),
        ("save.mirror=s3://${oc.env:PLANTED}/run",),
        ("data.root=/data/${oc.env:PLANTED}",),
        ("data.sources=[{root:'/data/${oc.env:PLANTED}'}]",),
    ],
    ids=lambda settings: settings[-1],
)
def test_a_variable_is_stored_by_name_and_read_again(settings, monkeypatch):
    first = compose(["image_size=64", *settings])
    stored, real = first.config.plain(), first.config.model_dump()
    assert SECRET in str(real) and SECRET not in str(stored)
    note_as_own(first.config)
    trusting = ["trust_code=true"] if "_target_" in str(settings) else []
    again = inherit(compose(trusting), stored, first.typed_keys, "train")
    assert again.model_dump() == real | {"trust_code": bool(trusting)} and SECRET not in str(again.plain())
    assert changes(stored, again, Kind.RECIPE) == changes(stored, again, Kind.OPERATIONAL) == []
    monkeypatch.delenv("PLANTED")
    monkeypatch.delenv("AS_JSON")
    with pytest.raises(UserError, match="Set the environment variable"):
        inherit(compose(trusting), stored, first.typed_keys, "train")


def test_what_a_resolver_makes_of_a_variable_is_not_stored():
    OmegaConf.register_new_resolver("backwards", lambda text: text[::-1], replace=True)
    stored = compose([NOTIFY, "+callbacks.notify.a='${backwards:${oc.env:PLANTED}}'"]).config.plain()
    assert stored["callbacks"]["notify"]["a"] == "${oc.env:CALLBACKS_NOTIFY_A}"


def test_the_recipe_and_numbers_are_stored_by_value_so_that_a_model_opens_anywhere(monkeypatch):
    for name, value in {"RATE": "0.5", "NAME": "resnet50", "KIND": "cpu"}.items():
        monkeypatch.setenv(name, value)
    typed = "optim.lr=${oc.env:RATE}", "backbone.name=${oc.env:NAME}", "save.every_minutes=${oc.env:RATE}"
    stored = compose([*typed, "trainer.accelerator=${oc.env:KIND}", "logger=mlflow"]).config.plain()
    assert "oc.env" not in str(stored) and stored["optim"]["lr"] == 0.5 and stored["backbone"]["name"] == "resnet50"


def test_a_value_that_format_1_stored_is_no_change_of_recipe():
    request = compose(["+backbone._target_=a.B", "+backbone.login=${oc.env:PLANTED}"])
    assert changes(request.config.model_dump(mode="json"), request.config, Kind.RECIPE) == []


def test_a_group_that_is_typed_out_is_remembered_without_its_arguments():
    request = compose(["~logger", f"++logger={{_target_:a.B,api_key:{SECRET}}}"])
    assert SECRET not in f"{typed_so_far(request, [])} {request.plain()}"


def test_an_override_that_cannot_be_read_is_shown_without_its_secret():
    with pytest.raises(UserError, match=r"Cannot read .*api_key:\*\*\*"):
        compose([f"+callbacks.a={{_target_:a.B,api_key:{SECRET}==}}"])


def test_an_invalid_value_from_the_environment_is_not_shown():
    with pytest.raises(UserError, match=r"epochs='\$\{PLANTED\}' is not valid"):
        compose(["epochs=${oc.env:PLANTED}"])


def test_a_planted_secret_is_in_no_file_and_no_printed_line(tiny, shapes):
    Path(SECRET).symlink_to(shapes)
    url = f"http://me@example.test:{SECRET}-typed@127.0.0.1/hook"
    settings = (
        *fault("Tells"),
        "+callbacks.Tells.login=${oc.env:PLANTED}",
        f"+callbacks.Tells.address='{url}'",
        "+callbacks.Tells.signed='https://127.0.0.1/a?sig=${oc.env:PLANTED}'",
        "data.root=${oc.env:PLANTED}",
        "logger=tensorboard",
        "save.mirror=out/mirror",
    )
    env = {"CALLBACKS_TELLS_ADDRESS": url}
    outcomes = [
        run(*tiny, *settings, "--cfg"),
        run(*tiny, *settings, "run_dir=out/run", "stop_at_step=5"),
        run("train", "resume=out/run", *fault("ShowOutputs", hook=url), expect=2),
        run("train", "resume=out/run", "trust_code=true", env=env | {"TELLS_FAILS": "1"}, expect=1),
        run("train", "resume=out/run", "trust_code=true", "run_dir=out/branch", env=env),
        run(*tiny, *settings, "--multirun", "seed=0,1", "run_dir=out/sweep", "save.mirror=null", "stop_at_step=1"),
        run("export", "checkpoint=out/run", "output=out/model.safetensors"),
        run("export", "checkpoint=out/run", "output=out/model.onnx", "fixed=true"),
        run("eval", "checkpoint=out/run", "run_dir=out/eval"),
        run("check", "data.root=${oc.env:PLANTED}", "run_dir=out/check"),
        run("eval", f"checkpoint=nope://127.0.0.1/a.ckpt?sig={SECRET}", expect=2),
    ]
    assert "login has 15 characters" in outcomes[4].output and "no login for ${PLANTED}" in outcomes[3].output
    assert [outcome.output for outcome in outcomes if SECRET in outcome.output] == []
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert len(files) > 40 and [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert str(Path.cwd()).encode() not in Path("out/model.onnx").read_bytes()
