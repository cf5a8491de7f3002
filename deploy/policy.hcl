# All that unghost needs for the keys at secret/unghost.
path "secret/data/unghost/*"     { capabilities = ["create", "read", "update"] }
path "secret/destroy/unghost/*"  { capabilities = ["update"] }
path "secret/metadata/unghost/*" { capabilities = ["read"] }
path "auth/token/renew-self"     { capabilities = ["update"] }
path "auth/token/lookup-self"    { capabilities = ["read"] }  # Optional: doctor says when the token ends.
