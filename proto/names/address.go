package names

import (
	"net"
	"strconv"
	"strings"

	"github.com/perigeemq/perigee/proto/errcode"
)

const maxAddress = 260

// CheckAddress returns an InvalidArgument error unless others could connect to address. The error calls
// it what.
func CheckAddress(what, address string) error {
	host, port, err := net.SplitHostPort(address)
	number, _ := strconv.ParseUint(port, 10, 32)
	unprintable := strings.ContainsFunc(address, func(r rune) bool { return r <= ' ' || r > '~' })
	if err != nil || len(address) > maxAddress || unprintable || number < 1 || number > 65535 || host == "" || net.ParseIP(host).IsUnspecified() {
		return errcode.New(errcode.InvalidArgument, "%s is %.80q; it must be a HOST:PORT that others can connect to", what, address)
	}
	return nil
}
