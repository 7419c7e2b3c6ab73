"""Every patch to SGLang. Each says why it exists, and what would let us delete it."""
