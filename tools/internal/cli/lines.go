package cli

import (
	"bufio"
	"bytes"
	"errors"
	"io"

	"github.com/perigeemq/perigee/internal/textfile"
)

var errLongLine = errors.New("the line is too long")

// lineReader splits text at LF or CRLF. Unlike bufio.Scanner, it does not pass off the text before a read
// error as a last line.
type lineReader struct {
	source *bufio.Reader
	limit  int
	long   []byte // a line that does not fit the source's buffer
}

// newLineReader reads lines of up to limit bytes, not counting their ends.
func newLineReader(r io.Reader, limit int) *lineReader {
	return &lineReader{source: bufio.NewReaderSize(textfile.NewReader(r), 256<<10), limit: limit}
}

// next returns a line, valid until the next call, or io.EOF. The last line needs no newline.
func (r *lineReader) next() ([]byte, error) {
	line, err := r.source.ReadSlice('\n')
	if errors.Is(err, bufio.ErrBufferFull) {
		r.long = append(r.long[:0], line...)
		for errors.Is(err, bufio.ErrBufferFull) {
			if len(r.long) > r.limit+1 {
				return nil, errLongLine
			}
			line, err = r.source.ReadSlice('\n')
			r.long = append(r.long, line...)
		}
		line = r.long
	}
	if err == nil {
		line = bytes.TrimSuffix(line[:len(line)-1], []byte{'\r'})
	} else if !errors.Is(err, io.EOF) || len(line) == 0 {
		return nil, err
	}
	if len(line) > r.limit {
		return nil, errLongLine
	}
	return line, nil
}
