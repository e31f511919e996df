"""CatBoost's JSON files, which CatBoost itself converts to its binary format."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from shapquad.errors import UnsupportedModelError
from shapquad.readers.catboost.cbm import CbmField, CbmModel
from shapquad.readers.catboost.ctrs import BY_CLASS, MEANS, read_identities
from shapquad.readers.common.refusals import faults_reported
from shapquad.releases import refuse_if_newer

_CONVERT = """
import sys, catboost
catboost.CatBoost().load_model(sys.argv[1], "json").save_model(sys.argv[2])
"""
# Far more than starting CatBoost and parsing take, so that only a parser that hangs runs out.
_START_SECONDS = 60
_BYTES_PER_SECOND = 1e6
_SEVERAL_TARGETS = (
    "MultiRMSE",
    "MultiRMSEWithMissingValues",
    "MultiLogloss",
    "MultiCrossEntropy",
    "SurvivalAft",
    "PythonUserDefinedMultiTarget",
)


def json_to_cbm(path: Path, release: str) -> bytes:
    """The model in a JSON file that `release` wrote, in the binary format."""
    if find_spec("catboost") is None:
        raise ValueError("Reading CatBoost's JSON needs the catboost package; a .cbm does not.")
    data = _convert(path, release)
    with faults_reported("The CatBoost model", "catboost", release):
        if _loses_ctrs(CbmModel.parse(data)):
            raise UnsupportedModelError(
                "Cannot explain this CatBoost model from JSON: its CTRs do not survive that "
                "format, so CatBoost itself would predict other numbers from this file. Save the "
                "original model as .cbm."
            )
    return data


def _loses_ctrs(model: CbmModel) -> bool:
    """CatBoost misreads tables of means, and writes one table for each projection and kind.

    A projection has more than one if there are several targets, or a kind is asked for twice.
    """
    identities = read_identities(model.records(CbmField.CTR_FEATURES).child(0).child(0))
    kinds = {kind for _, kind, _ in identities}
    if not kinds.isdisjoint(MEANS):
        return True
    if kinds.isdisjoint(BY_CLASS):
        return False
    params = json.loads(model.metadata.get(b"params", "{}"))
    options = params.get("cat_feature_params", {})
    requests = [
        options.get("simple_ctrs", []),
        options.get("combinations_ctrs", []),
        *(options.get("per_feature_ctrs") or {}).values(),
    ]
    return params.get("loss_function", {}).get("type") in _SEVERAL_TARGETS or any(
        len({ctr["ctr_type"] for ctr in request}) < len(request) for request in requests
    )


def _convert(path: Path, release: str) -> bytes:
    """Convert in another process, because CatBoost's JSON loader crashes on some damaged files."""
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, "model.cbm")
        try:
            subprocess.run(
                [sys.executable, "-P", "-c", _CONVERT, path, converted],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=True,
                timeout=_START_SECONDS + path.stat().st_size / _BYTES_PER_SECOND,
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            said = (error.stderr or b"").decode(errors="replace").strip().rpartition("\n")[2]
            fault = said or "its loader crashed or hung"
            refuse_if_newer("catboost", release, f"the installed CatBoost cannot load it ({fault})")
            raise ValueError(
                f"CatBoost cannot load this JSON model, which may be corrupt or cut short: "
                f"{fault}. Save the model again, as .cbm."
            ) from None
        return converted.read_bytes()
