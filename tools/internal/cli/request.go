package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/admin-console/notation"
	"github.com/perigeemq/perigee/proto/names"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

func (a *app) requestCommand() *cobra.Command {
	var m perigee.Message
	cmd := &cobra.Command{
		Use:   "request TOPIC [BODY]",
		Short: "Send a request, and print the reply",
		Long: `Without BODY, or with -, all of standard input is the body. It prints the body of the first reply, or with --json
the whole message. It exits 1 if the responder fails, or if no reply comes within --timeout.`,
		Example: `  perigee consume prices --group pricing --exec ./quote   # in one terminal
  perigee request prices '{"sku":"A-17"}'                 # in another`,
		Args: arguments(names.Topic),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if m.Topic = args[0]; len(args) == 2 && (args[1] != "-" || cmd.ArgsLenAtDash() >= 0) {
				m.Body = []byte(args[1])
			} else if m.Body, err = a.readBody(cmd.Context()); err != nil {
				return err
			}
			return a.request(cmd.Context(), &m)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&m.Key, "key", "", "the `key`, which picks the queue, keeps the order and finds the request")
	flags.StringVar(&m.Tag, "tag", "", "the `tag`, which responders can filter by")
	mayBeEmpty(flags, "key", "tag")
	headerFlag(flags, &m.Headers)
	return cmd
}

// readBody is readInput, but for an interrupt, which it does not outwait.
func (a *app) readBody(ctx context.Context) ([]byte, error) {
	if isTerminal(a.stdin) {
		a.note("Reading standard input. Ctrl-D ends it.")
	}
	var body []byte
	done := make(chan error, 1)
	go func() { // ends with the process if the input never does
		var err error
		body, err = a.readInput()
		done <- err
	}()
	select {
	case err := <-done:
		return body, err
	case <-ctx.Done():
		return nil, errors.New("nothing was sent")
	}
}

func (a *app) request(ctx context.Context, m *perigee.Message) error {
	client, err := a.connect(ctx)
	if err != nil {
		return err
	}
	defer client.Close()
	producer, err := client.NewProducer(perigee.ProducerConfig{})
	if err != nil {
		return err
	}
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	defer producer.Close(ctx)
	reply, err := producer.Request(ctx, m)
	switch {
	case errors.Is(err, perigee.ErrNoReply) && errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("the request was sent, and no reply came within %v; see whether a responder reads topic %s, or raise --timeout", a.timeout, m.Topic)
	case err != nil:
		return err
	case a.json:
		_, err = a.out.Write(a.endJSON(notation.Writer{}.AppendUnstored(nil, reply), 0))
	default:
		// A program's output has its newline already.
		reply.Body = bytes.TrimSuffix(reply.Body, []byte("\n"))
		_, err = a.out.Write(a.appendMessage(nil, &perigee.Received{Message: *reply}))
	}
	return err
}
