"""What is printed as a warning is one in the verdict and the JSON too."""

import json

from helpers import between_matmuls, cli, saved


def test_an_overridden_hazard_makes_the_verdict_warn_and_names_its_node(tmp_path):
    """The branch adds nothing to the output, so no error can be the cause of the warning."""
    model = between_matmuls("[floor] f = Floor (a)  z = Sub (f, f)  b = Add (a, z)")

    def report(*flags):
        done = cli("convert", saved(model, tmp_path / "m.onnx"), "--json", tmp_path / "r.json", *flags)
        assert done.exit_code == 0
        return json.loads((tmp_path / "r.json").read_text())

    assert report()["verdict"] == "pass"
    forced = report("--force-narrow", "Floor")
    (found,) = (each for each in forced["diagnostics"] if each["severity"] != "note")
    assert (forced["verdict"], forced["findings"]) == ("warn", [found["text"]])
    assert (found["code"], found["severity"], found["node"]) == ("hazard_overridden", "warn", "floor")
    assert "overrides a hazard" in found["text"]
