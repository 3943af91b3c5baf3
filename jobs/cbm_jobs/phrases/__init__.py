"""The job behind `cbm concepts`, in which a vision-language model labels concepts from phrases."""
