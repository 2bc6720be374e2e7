def upper(record):
    return {"text": record["text"].upper()}
