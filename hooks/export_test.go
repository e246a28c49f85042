package hooks

// TokensForNomad lets the tests see what a Nomad client is handed.
var TokensForNomad = nomadTokens
