"""What a reply must and must not say: state machines that mask tokens before they are sampled."""
