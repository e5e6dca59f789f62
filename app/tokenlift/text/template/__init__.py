"""What a chat template takes, and what it shows of its model, found by rendering samples."""
