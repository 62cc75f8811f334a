"""The scan curve partition: lasers whose directions are smooth curves of the firing index."""
