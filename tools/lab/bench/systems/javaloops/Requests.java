import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintWriter;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Scanner;

/** Answers java.go. A connection carries one line of request, and one of reply: "ok" and numbers, or "error" and why. */
final class Requests {
    /** Answers the requests that are not jobs. Every system has "stored TOPIC QUEUES". */
    interface Others {
        String answer(String verb, Scanner arguments) throws Exception;
    }

    private final Loops loops;
    private final byte[] noise;
    private final Others others;

    private Requests(Loops loops, byte[] noise, Others others) {
        this.loops = loops;
        this.noise = noise;
        this.others = others;
    }

    /** Returns only by an exception. */
    static void serve(String port, String noiseFile, Client client, Others others) throws IOException {
        Requests requests = new Requests(new Loops(client), Files.readAllBytes(Path.of(noiseFile)), others);
        try (ServerSocket listener = new ServerSocket(Integer.parseInt(port), 1, InetAddress.getByName("127.0.0.1"))) {
            while (true) {
                requests.serve(listener.accept());
            }
        }
    }

    private void serve(Socket socket) throws IOException {
        try (socket; PrintWriter out = new PrintWriter(socket.getOutputStream())) {
            String request = new BufferedReader(new InputStreamReader(socket.getInputStream())).readLine();
            if (request == null) {
                return;
            }
            try {
                out.println("ok " + answer(new Scanner(request)));
            } catch (Exception e) {
                e.printStackTrace();
                out.println("error " + e.toString().replace('\n', ' '));
            }
        }
    }

    private String answer(Scanner in) throws Exception {
        String verb = in.next();
        return switch (verb) {
            case "send" -> loops.send(Job.read(in, noise));
            case "call" -> loops.call(Job.read(in, noise), in.nextInt());
            case "consume" -> loops.consume(Job.read(in, noise));
            case "relay" -> loops.relay(Job.read(in, noise), in.nextLong());
            default -> others.answer(verb, in);
        };
    }
}
