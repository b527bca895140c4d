"""Texts to token ids. The rows of one request are padded to its longest."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer


class Step:
    def __init__(self, folder: Path, parameters: Mapping[str, str]) -> None:
        self.max_length = int(parameters["max_length"])
        self.pad_id = int(parameters["pad_id"])
        self.pad_to_multiple_of = int(parameters.get("pad_to_multiple_of", 1))
        self.prompt = parameters.get("prompt", "")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(self.max_length, direction=parameters.get("truncation_side", "right"))

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        # A text that is not UTF-8 raises a ValueError.
        texts = [self.prompt + text.decode() for text in inputs["text"].flat]
        pairs = [text.decode() for text in inputs["text_pair"].flat] if "text_pair" in inputs else [None] * len(texts)
        encodings = list(map(self.tokenizer.encode, texts, pairs))
        if not all(map(len, encodings)):
            raise ValueError("a text has no tokens")
        longest = max(map(len, encodings))
        shape = len(encodings), min(longest + -longest % self.pad_to_multiple_of, self.max_length)
        ids, mask, types = np.full(shape, self.pad_id, np.int64), np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        offsets = np.zeros((*shape, 2), np.int32)
        for row, each in enumerate(encodings):
            real = row, slice(len(each))
            ids[real], mask[real], types[real], offsets[real] = each.ids, 1, each.type_ids, each.offsets
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types, "offsets": offsets}
