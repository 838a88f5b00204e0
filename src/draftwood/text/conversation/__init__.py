"""Getting all of a conversation through a chat template: probing what the template shows, and rewriting the rest."""
