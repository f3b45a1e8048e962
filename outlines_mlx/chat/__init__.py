"""From a prompt to token ids: messages, the template, and where an answer starts."""
