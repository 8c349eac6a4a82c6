"""N-gram tables on several ranks: sharded by rows, or replicated beside DDP and FSDP2."""
