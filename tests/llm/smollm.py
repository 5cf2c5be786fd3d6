"""The one real model that the tests use. Run this file, with transformers installed, to record its
greedy tokens in smollm.json."""

import json
from pathlib import Path

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECORDED = Path(__file__).with_name("smollm.json")
TOPICS = ("gravity", "a compiler", "the Roman Empire", "photosynthesis", "café crème")
FORMS = ("What is {}?", "Write a poem about {}.", "List five facts about {}.", "Explain {} 🙂")
CONVERSATIONS = [[{"role": "user", "content": f.format(t)}] for t in TOPICS for f in FORMS]
NEW_TOKENS = 64


def record():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    inputs = tokenizer.apply_chat_template(
        CONVERSATIONS, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    tokens = model.generate(
        **inputs, do_sample=False, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS
    )
    rows = [json.dumps(row) for row in tokens[:, -NEW_TOKENS:].tolist()]
    RECORDED.write_text("[\n" + ",\n".join(rows) + "\n]\n")


if __name__ == "__main__":
    record()
