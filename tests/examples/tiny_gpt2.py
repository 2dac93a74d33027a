"""Saves a small untrained GPT-2 in the folder that it is given. The ranks run it, since they have
to import transformers anyway.
"""

import sys

import tokenizers
import torch.distributed as dist
import transformers

dist.init_process_group("hpcdl")
if dist.get_rank() == 0:
    folder = sys.argv[1]
    byte_level = tokenizers.ByteLevelBPETokenizer()
    byte_level.train_from_iterator([], vocab_size=256, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level).save_pretrained(folder)
    sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
dist.barrier()
dist.destroy_process_group()
