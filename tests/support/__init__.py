"""What tests share: real servers, a real service, and ways to wait for them."""
