"""Export fitted rules once, and serve them with onnxruntime and numpy alone."""

import json
import subprocess

import numpy as np
import onnxruntime

# Where the rules are made. This is the only step that needs entail-logic.
command = ["entail-logic", "export", "rules/photos_fitted.pl", "--decisions", "-o", "photos.onnx"]
subprocess.run(command, check=True)

# On the server. The file names its own columns.
session = onnxruntime.InferenceSession("photos.onnx")
labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])


def predict_tags(scores: dict[str, float]) -> dict[str, float]:
    """Return the tags to show for one photo, with their corrected probabilities."""
    row = np.array([[scores[label] for label in labels]], np.float32)
    (corrected,), (decisions,) = session.run(["corrected", "decisions"], {"scores": row})
    return {labels[i]: round(float(corrected[i]), 2) for i in np.flatnonzero(decisions)}


scores = {"beach": 0.9, "sea": 0.8, "water": 0.4, "outdoor": 0.7, "indoor": 0.55}
print(predict_tags(dict.fromkeys(labels, 0.05) | scores))
