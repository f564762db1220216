"""Between text and tokens: the tokenizer, chat templates and streamed decoding."""
