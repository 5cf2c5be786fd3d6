"""Finds an answer in a passage with BERT:  question_answering.py QUESTION PASSAGE

It downloads DistilBERT, fine-tuned on SQuAD, and needs torch and transformers to export it.
"""

import io
import sys

import numpy as np
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import tensorkiln as kiln

MODEL = "distilbert/distilbert-base-cased-distilled-squad"
INPUTS = ["input_ids", "attention_mask"]

if len(sys.argv) != 3:
    sys.exit(__doc__)
question, passage = sys.argv[1:]
tokens = AutoTokenizer.from_pretrained(MODEL)(
    question, passage, truncation="only_second", return_tensors="np"
)

exported = io.BytesIO()
torch.onnx.export(
    AutoModelForQuestionAnswering.from_pretrained(MODEL, attn_implementation="eager"),
    tuple(torch.from_numpy(tokens[name]) for name in INPUTS),
    exported,
    input_names=INPUTS,
    output_names=["start", "end"],
    dynamic_axes={name: {1: "length"} for name in INPUTS},
    dynamo=False,
)
lengths = ((1, 4), (1, 128), (1, 512))
engine = kiln.build(exported.getvalue(), precision="fp16", shapes=dict.fromkeys(INPUTS, lengths))
outputs = engine.run({name: tokens[name] for name in INPUTS})

# The best span starts before it ends, and lies in the passage.
in_passage = np.array(tokens.sequence_ids()) == 1
scores = outputs["start"].T + outputs["end"]
scores[~np.triu(np.outer(in_passage, in_passage))] = -np.inf
first, last = divmod(int(scores.argmax()), len(scores))
print(passage[tokens.token_to_chars(first).start : tokens.token_to_chars(last).end])
